"""The steps that a route provides. `reference.py` defines them; `triton.py` and `cubin/` match it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from typing import NamedTuple, Protocol, cast

import torch
from torch import Tensor

from tileway.ops.block_sparse.tiling import Tiling


class Pattern(NamedTuple):
    """Which keys each query sees."""

    queries: Tiling
    keys: Tiling
    bits: Tensor | None = None  # contiguous [B or 1, H or 1, query tiles, words]; None selects every tile
    sizes: Tensor | None = None  # int32 [key tiles]: only so many keys of each tile exist. Needs `bits`.
    counts: Tensor | None = None  # int32, of the bits in each row; given when some rows are far longer than others


class Gated(NamedTuple):
    """The term `gate · coarse`, in which a token reads its tile's row."""

    gate: Tensor | float
    coarse: Tensor  # contiguous fp32 [B, tiles, H, D]


class Attended(NamedTuple):
    out: Tensor
    lse: Tensor  # fp32 [B, S, H], natural log
    bare: Tensor | None = None  # `out` without the gated term


class Backend(Protocol):
    """Inputs are checked, not empty, and may have any strides. Results are contiguous."""

    def tile_mean(self, xs: Sequence[Tensor], tiling: Tiling, sizes: Tensor | None) -> Tensor: ...

    def tile_mean_backward(self, d_mean: Tensor, tiling: Tiling, sizes: Tensor | None) -> Tensor: ...

    def topk_mask(self, scores: Tensor, k: int) -> Tensor: ...

    def choose(self, q_mean: Tensor, k_mean: Tensor, scale: float, topk: int, always: int, into: Tensor) -> None: ...

    def pack(self, mask: Tensor) -> Tensor: ...

    def attend(
        self,
        qkv: Sequence[Tensor],
        pattern: Pattern,
        scale: float,
        gated: Gated | None = None,
        bare: torch.dtype | None = None,
    ) -> Attended: ...

    def attend_backward(
        self,
        d_out: Tensor,
        qkv: Sequence[Tensor],
        result: Attended,
        pattern: Pattern,
        scale: float,
        d_means: Sequence[Tensor] | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]: ...

    def gate_backward(
        self, d_out: Tensor, gated: Gated, tiling: Tiling, wanted: bool
    ) -> tuple[Tensor, Tensor | None]: ...


@cache
def backend(route: str) -> Backend:
    """A route's module, imported on first use so that Triton is needed only by its own route."""
    return cast("Backend", import_module(f"tileway.ops.vsa.{route}"))
