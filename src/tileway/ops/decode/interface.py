"""The steps that a route provides. `reference.py` defines them; `triton.py` and `cubin.py` match it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

MAX_KEYS = 1 << 30  # of a sequence, on the fast routes


class Tensors(NamedTuple):
    """Checked and not empty, with any strides. Indices are int32 or int64; sinks and scales are of any float type."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor | None  # contiguous fp32 [B, T, Hq]
    lengths: Tensor | None
    starts: Tensor | None
    page_table: Tensor | None
    sinks: Tensor | None
    k_scale: Tensor | None  # one element, or one for each KV head
    v_scale: Tensor | None
    q_lengths: Tensor | None
    k_new: Tensor | None  # given together with `v_new`
    v_new: Tensor | None


class Settings(NamedTuple):
    window: int | None
    softcap: float | None
    scale: float
    k_scale: float  # 1 where a tensor is given
    v_scale: float
    is_deterministic: bool


class Parts(NamedTuple):
    outs: Tensor
    lses: Tensor
    sinks: Tensor | None


Run = Callable[[Tensors], None]


class Steps(Protocol):
    def prepare(self, tensors: Tensors, settings: Settings) -> Run:
        """What appends `k_new` and `v_new`, and fills `out` and `lse`, for any tensors of the same signature.

        It holds on to none. The cache's length or number of pages, the table's width and their strides may change.
        """

    def prepare_merge(self, tensors: Parts, /) -> Callable[[Parts], tuple[Tensor, Tensor]]: ...
