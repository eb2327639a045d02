"""What the launchers of all attention cubins share: one side stays stationary, and the other streams past it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tileway.ops.block_sparse import mask_kernels, tables
from tileway.ops.block_sparse.interface import Mask
from tileway.ops.block_sparse.masks import words
from tileway.ops.block_sparse.tiling import Tiling
from tileway.runtime.kernel import TYPE_NAMES, Kernel, kernel


class Entry(NamedTuple):
    """An attention kernel, without the dtype and head size that end its name."""

    cubin: str
    name: str
    launcher: Callable[..., Run]  # the `prepare` of its chips

    def prepare(self, stationary: Stationary, streamed: Streamed, /, **params: object) -> Run:
        """The streamed tensors must be readable in place."""
        return self.launcher(self, stationary, streamed, params)

    def kernel(self, x: Tensor, shared: int = 0) -> Kernel:
        return kernel(self.cubin, f"{self.name}_{TYPE_NAMES[x.dtype]}_{x.shape[3]}", x.device, shared=shared)


class Stationary(NamedTuple):
    tiling: Tiling
    masks: tuple[int, int] | None = None  # The batch and heads of the bit rows, if there are any.
    has_counts: bool = False

    @property
    def mask_count(self) -> int:
        return 1 if self.masks is None else self.masks[0] * self.masks[1]

    def prepare_order(self, device: torch.device) -> Callable[[Mask], Tensor | None]:
        """What gives the order in which a call's groups run, or None for that of their tables."""
        if not self.has_counts:
            return lambda _: None
        tiles = tables.schedule(self.tiling, device).tiles
        longest_first = mask_kernels.prepare_order(self.mask_count, self.tiling.num_tiles, tiles)
        return lambda mask: None if mask.counts is None else longest_first(mask.counts)


class Streamed(NamedTuple):
    first: Tensor
    second: Tensor
    tiling: Tiling
    has_sizes: bool = False


Run = Callable[[Tensor, Tensor, Mask, Tensor | None, list[int]], None]
"""Takes the two streamed tensors, the stationary side's mask, the statistics, and the addresses of the `Params`."""


def schedule_fields(stationary: Stationary, streamed: Streamed, other: tables.Schedule) -> dict[str, object]:
    """The fields of `Schedule` (schedule.cuh) that are the same on every chip. `other` is the streamed side's."""
    own, (mask_batches, mask_heads) = (
        tables.schedule(stationary.tiling, streamed.first.device),
        stationary.masks or (1, 1),
    )
    return {
        "tokens": own.tokens,
        "tiles": own.tiles,
        "heads": streamed.first.shape[2],
        "groups": len(own.tiles),
        "masks": stationary.mask_count,
        "mask_batch": mask_heads if mask_batches > 1 else 0,
        "mask_head": mask_heads > 1,
        "rows": stationary.tiling.num_tiles,
        "words": words(streamed.tiling.num_tiles),
        "volume": streamed.tiling.volume,
        "slots": other.tokens.numel(),
    }
