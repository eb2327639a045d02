"""When the 16-bit forward takes three groups to a work tile, and when it then matches, staggers and paces them."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from tileway.ops.block_sparse import tables
from tileway.ops.block_sparse.interface import Mask
from tileway.ops.block_sparse.masks import words
from tileway.ops.block_sparse.schedule import Stationary, Streamed
from tileway.ops.block_sparse.slots import GROUP
from tileway.ops.operands import Output
from tileway.runtime.kernel import kernel, multiprocessors
from tileway.runtime.launch import PER_CALL, Launch, addresses

MATCH = "sm90/block_sparse/match"
TRIO = 3
_GROUPS, _SHARED_BYTES = 192, 102 * 1024  # of a block of match.cu

# Work tiles of three groups take longer, so they pay only in a launch that has more than so many waves of pairs.
PAIR_WAVES = 5
# Matching saves a few percent, which is more than its own launch takes from this many pairs of tiles on.
MATCHED_PAIRS = 1 << 21
# Data that every multiprocessor reads has half of an H100's L2. If a head's keys and values take more, the blocks are
# staggered. That costs half the time of a work tile, so a launch must have many waves.
STAGGERED_BYTES, STAGGERED_WAVES = 25 << 20, 16
# Pacing costs time while L2 holds most of a head. On an H100 it starts to pay near this size, and saves up to two
# fifths at 390 MB.
PACED_BYTES = 3 * STAGGERED_BYTES


def are_faster(stationary: Stationary, streamed: Streamed) -> bool:
    """Whether trios beat pairs. They do not on tiles of 128 or 256, whose halves share every load in a pair."""
    x, tiling = streamed.first, stationary.tiling
    groups = len(x) * stationary.heads * len(tables.schedule(tiling, x.device).tiles)
    return tiling.volume == GROUP and groups > PAIR_WAVES * 2 * multiprocessors(x.device)


def are_staggered(stationary: Stationary, streamed: Streamed, work_tiles: int) -> bool:
    """See trio_sweep.cuh. Without a mask all work tiles are equally long, so the blocks keep in step by themselves."""
    is_long = work_tiles >= STAGGERED_WAVES * multiprocessors(streamed.first.device)
    return stationary.masks is not None and _head_bytes(streamed) > STAGGERED_BYTES and is_long


def are_paced(streamed: Streamed) -> bool:
    """Whether staggered blocks also wait for each other."""
    return _head_bytes(streamed) > PACED_BYTES


def _head_bytes(streamed: Streamed) -> int:
    x = streamed.first
    return 2 * x.shape[1] * x.shape[3] * x.element_size()


def prepare_order(stationary: Stationary, streamed: Streamed) -> Callable[[Mask], Tensor | None]:
    """What gives the order of a call's groups. Rows that differ widely in length are sorted by that instead."""
    x, columns = streamed.first, streamed.tiling.num_tiles
    pairs = len(x) * stationary.heads * stationary.tiling.num_tiles * columns
    if stationary.masks is None or stationary.has_counts or pairs < MATCHED_PAIRS:
        return stationary.prepare_order(x.device)
    return prepare_match(stationary, columns, x.device)


def prepare_match(stationary: Stationary, columns: int, device: torch.device) -> Callable[[Mask], Tensor | None]:
    """Puts groups that select much the same tiles into one work tile. Groups of several tiles keep their places."""
    table, masks = tables.schedule(stationary.tiling, device), stationary.mask_count
    groups, kept = len(table.tiles), table.mixed + -table.mixed % TRIO
    if kept >= groups:
        return lambda _: None
    new_order = Output(table.tiles, (masks, groups)).new
    launch = Launch(
        kernel(MATCH, "sparse_match", device, shared=_SHARED_BYTES),
        masks * -(-(groups - kept) // _GROUPS),
        bits=PER_CALL,
        order=PER_CALL,
        tiles=table.tiles,
        rows=stationary.tiling.num_tiles,
        words=words(columns),
        groups=groups,
        kept=kept,
    )

    def run(mask: Mask) -> Tensor:
        order = new_order()
        launch(*addresses(mask.bits, order))
        return order

    return run
