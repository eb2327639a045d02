"""The steps that a route provides. `reference.py` defines them; the other routes match it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

GROUP = 16  # values that share a scale

Qkv = tuple[Tensor, Tensor, Tensor]


class Settings(NamedTuple):
    """What, beside the tensors, defines the arithmetic."""

    causal: bool
    scale: float
    kv_tile: int
    dv: str  # "row_max" or "normalized"


class Attended(NamedTuple):
    """The output, and what the backward needs on any route."""

    out: Tensor
    high_precision: Tensor | None  # O', the output with unquantised weights; made only for training
    lse: Tensor  # fp32 [B, S, H], natural log
    row_max: Tensor  # fp32 [B, S, H]: m, the largest visible score, scale included


class Backward(NamedTuple):
    d_out: Tensor
    qkv: Qkv
    high_precision: Tensor
    lse: Tensor
    row_max: Tensor


class Steps(Protocol):
    """Each `prepare` returns what runs its step on any tensors of the same signature, and holds on to none.

    Inputs are checked, not empty, not yet quantised, and may have any strides. Results are contiguous.
    """

    def prepare_quantize(self, x: Tensor, /) -> Callable[[Tensor], Tensor]: ...

    def prepare_forward(self, qkv: Qkv, /, settings: Settings, trains: bool) -> Callable[[Qkv], Attended]: ...

    def prepare_backward(self, tensors: Backward, /, settings: Settings) -> Callable[[Backward], Qkv]: ...
