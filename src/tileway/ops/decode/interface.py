"""The steps that a route provides. `reference.py` defines them; `triton.py` and `cubin.py` match it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import NamedTuple, Protocol, cast

from torch import Tensor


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
    k_scale: Tensor | None
    v_scale: Tensor | None


class Settings(NamedTuple):
    window: int | None
    softcap: float | None
    scale: float
    k_scale: float  # 1 where a tensor is given
    v_scale: float
    is_deterministic: bool


Run = Callable[[Tensors], None]


class Backend(Protocol):
    def prepare(self, tensors: Tensors, settings: Settings) -> Run:
        """What fills `out` and `lse` for any tensors of these shapes, strides, dtypes, device and alignment.

        It holds on to no tensor. Callers keep it, so that a repeated call costs little more than its launch.
        """

    def merge(self, outs: Tensor, lses: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]: ...


@cache
def backend(route: str) -> Backend:
    """A route's module, imported on first use so that Triton is needed only by its own route."""
    return cast("Backend", import_module(f"tileway.ops.decode.{route}"))
