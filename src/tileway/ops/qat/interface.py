"""The steps that a route provides. `reference.py` defines them; the other routes match it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import NamedTuple, Protocol, cast

from torch import Tensor

GROUP = 16  # values that share a scale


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


class Backend(Protocol):
    """Inputs are checked, not empty, not yet quantised, and may have any strides. Results are contiguous."""

    def quantize(self, x: Tensor) -> Tensor: ...

    def attend(self, qkv: Sequence[Tensor], settings: Settings, trains: bool) -> Attended: ...

    def attend_backward(
        self,
        d_out: Tensor,
        qkv: Sequence[Tensor],
        high_precision: Tensor,
        lse: Tensor,
        row_max: Tensor,
        settings: Settings,
    ) -> tuple[Tensor, Tensor, Tensor]: ...


@cache
def backend(route: str) -> Backend:
    """A route's module, imported on first use so that Triton is needed only by its own routes."""
    return cast("Backend", import_module(f"tileway.ops.qat.{route}"))
