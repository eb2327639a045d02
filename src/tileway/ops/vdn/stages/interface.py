"""The steps that a route provides. `reference.py` defines them; `triton.py` and `cubin.py` match it."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Protocol, cast

from torch import Tensor


class Backend(Protocol):
    """Inputs are checked, not empty, and may have any strides. Activations come as `[F, S, H, d]` views.

    Each step fills `out`, a `[F, S, H, d]` view of a new tensor, which is dense in that order or as `[F, H, S, d]`.
    Weights and `beta` are of any floating-point type but fp64 on the fast routes.
    """

    def temporal_conv_act(self, x: Tensor, weight: Tensor, l2norm: bool, out: Tensor) -> None:
        """`weight` is `[H · d, 5]`."""

    def silu_l2norm(self, x: Tensor, l2norm: bool, out: Tensor) -> None: ...

    def frame_stats_prep(self, key: Tensor, value: Tensor, beta: Tensor, outs: tuple[Tensor, ...]) -> None:
        """`beta` is `[F, S, H]`. `outs` are k, k in fp32, fp32 k·β and v·β, each dense as `[F, H, S, d]`."""

    def linear_epilogue(self, readout: Tensor, weight: Tensor, gate: Tensor, eps: float, out: Tensor) -> None:
        """`weight` is `[d]`."""


@cache
def backend(route: str) -> Backend:
    """A route's module, imported on first use so that Triton is needed only by its own route."""
    return cast("Backend", import_module(f"tileway.ops.vdn.stages.{route}"))
