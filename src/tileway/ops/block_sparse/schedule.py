"""What the launchers of all attention cubins share: one side stays stationary, and the other streams past it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tileway.ops.block_sparse import mask_kernels, tables
from tileway.ops.block_sparse.interface import Mask, Summaries
from tileway.ops.block_sparse.masks import words
from tileway.ops.block_sparse.tiling import Tiling
from tileway.runtime.kernel import TYPE_NAMES, Kernel, kernel
from tileway.runtime.launch import PER_CALL, addresses


class Entry(NamedTuple):
    """An attention kernel, without the dtype and head size that end its name."""

    cubin: str
    name: str
    launcher: Callable[..., Run]  # the `prepare` of its chips
    pack: str | None = None  # An 8-bit kernel reads its streamed tensors as this cubin's pack pass wrote them.

    def prepare(self, stationary: Stationary, streamed: Streamed, /, **params: object) -> Run:
        """The streamed tensors must be readable in place."""
        return self.launcher(self, stationary, streamed, params)

    def kernel(self, x: Tensor, shared: int = 0) -> Kernel:
        return kernel(self.cubin, f"{self.name}_{TYPE_NAMES[x.dtype]}_{x.shape[3]}", x.device, shared=shared)


class Stationary(NamedTuple):
    tiling: Tiling
    heads: int  # a multiple of the streamed side's
    masks: tuple[int, int] | None = None  # The batch and heads of the bit rows, if there are any.
    has_counts: bool = False

    @property
    def mask_count(self) -> int:
        return 1 if self.masks is None else self.masks[0] * self.masks[1]

    @property
    def mask_strides(self) -> dict[str, int]:
        """How the kernels find the mask of a sample and a head."""
        batches, heads = self.masks or (1, 1)
        return {"mask_batch": heads if batches > 1 else 0, "mask_head": heads > 1}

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
    token_tables: int = 0  # The samples for which `streamed_tokens` has a table, or 0 if it gives the tiling's.
    summaries: Summaries | None = None


Run = Callable[[Tensor, Tensor, Mask, Tensor | None, list[int]], None]
"""Takes the two streamed tensors, the stationary side's mask, the statistics, and the addresses of the `Params`."""


def schedule_fields(stationary: Stationary, streamed: Streamed, other: tables.Schedule) -> dict[str, object]:
    """The fields of `Schedule` (schedule.cuh) that are the same on every chip. `other` is the streamed side's."""
    own = tables.schedule(stationary.tiling, streamed.first.device)
    summaries = streamed.summaries or Summaries(0, 0)
    regrouped = {"tokens": PER_CALL, "log_sizes": PER_CALL, "tokens_head": own.tokens.numel()}
    return {
        **(regrouped if streamed.summaries else {"tokens": own.tokens, "log_sizes": None, "tokens_head": 0}),
        "summary_groups": summaries.groups,
        "first_summarized": summaries.first_tile,
        "tiles": own.tiles,
        "heads": stationary.heads,
        "sharing_heads": stationary.heads // streamed.first.shape[2],
        "streamed_batch": other.tokens.numel() if streamed.token_tables > 1 else 0,
        "groups": len(own.tiles),
        "masks": stationary.mask_count,
        **stationary.mask_strides,
        "rows": stationary.tiling.num_tiles,
        "words": words(streamed.tiling.num_tiles),
        "volume": streamed.tiling.volume,
        "slots": other.tokens.numel(),
    }


def regrouped_fields(mask: Mask) -> Sequence[int]:
    """A call's values for `schedule_fields`."""
    return () if mask.regrouped is None else addresses(mask.regrouped.queries, mask.regrouped.log_sizes)


def streamed_tokens(tokens: Tensor, mask: Mask) -> Tensor:
    """The streamed slots' tokens in a call, given those of the tiling. A hidden key is -1, as padding is."""
    if mask.regrouped is not None:
        return mask.regrouped.keys
    return tokens if mask.keys is None else tokens.where(mask.keys[:, tokens], -1).contiguous()
