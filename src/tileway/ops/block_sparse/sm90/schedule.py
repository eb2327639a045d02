"""Launching a block-sparse kernel, which holds one side of the attention still and streams the other past it."""

from __future__ import annotations

import ctypes
import math
from ctypes import c_int, c_void_p
from typing import NamedTuple

from torch import Tensor

from tileway.ops.block_sparse import tables
from tileway.ops.block_sparse.bits import WORD
from tileway.ops.block_sparse.slots import GROUP
from tileway.ops.block_sparse.sm90 import pieces
from tileway.ops.block_sparse.tiling import Tiling
from tileway.runtime import counters
from tileway.runtime.kernel import LANES, TYPE_NAMES, address, kernel, multiprocessors

SHARED_BYTES = 227 * 1024
_GROUPS, _WORDS = 8, 8  # of a warp of sparse_select.cu
# What it writes grows with the square of the length. Past this, and this share of the output, launches take turns.
SELECTED_BYTES, SELECTED_SHARE = 8 << 20, 1 / 8


class Schedule(ctypes.Structure):
    """Mirrors `Schedule` in sparse_schedule.cuh."""

    _fields_ = (
        *((name, c_void_p) for name in ("counter", "tokens", "tiles", "order", "bits", "selected")),
        *((name, c_void_p) for name in ("pieces", "piece_tiles", "sizes", "stats")),
        *((name, c_int) for name in ("items", "heads", "groups", "first_turn", "turns")),
        *((name, c_int) for name in ("masks", "mask_batch", "mask_head", "rows", "words", "selected_words")),
        *((name, c_int) for name in ("piece_count", "wholes", "volume", "slots")),
    )


class Still(NamedTuple):
    tiling: Tiling
    bits: Tensor | None  # a row for each of its tiles
    order: Tensor | None = None  # int32 [masks, groups]


class Streamed(NamedTuple):
    first: Tensor
    second: Tensor
    tiling: Tiling
    sizes: Tensor | None = None
    stats: Tensor | None = None  # fp32 [B, H, slots, width]


def launch(cubin: str, still: Still, streamed: Streamed, params: ctypes.Structure, name: str) -> None:
    """Run the kernel `name` of `cubin` with one resident block on each multiprocessor."""
    x, has_sizes = streamed.first, streamed.sizes is not None
    (batch, _, heads, dim), device = x.shape, x.device
    function = kernel(cubin, f"{name}_{TYPE_NAMES[x.dtype]}_{dim}", device, params=3, shared=SHARED_BYTES)
    tokens, tiles = tables.groups(still.tiling, device)
    table = pieces.table(streamed.tiling, device, has_sizes=has_sizes)
    groups = tiles.shape[0]
    mask_batches, mask_heads, rows, words = (1, 1, 0, 0) if still.bits is None else still.bits.shape
    masks, strips = mask_batches * mask_heads, -(-table.tiles.shape[0] // (_WORDS * WORD))
    selected, turns = None, groups
    if still.bits is not None:
        turns = _turns(groups, 4 * masks * strips * _WORDS, batch * heads * GROUP * dim * x.element_size())
        selected = still.bits.new_empty(masks, turns, strips * _WORDS)
    schedule = Schedule(
        counters.address(device.index, 1),
        *map(address, (tokens, tiles, still.order, still.bits, selected)),
        *map(address, (table.records, table.tiles, streamed.sizes, streamed.stats)),
        heads=heads,
        groups=groups,
        masks=masks,
        mask_batch=mask_heads if mask_batches > 1 else 0,
        mask_head=mask_heads > 1,
        rows=rows,
        words=words,
        selected_words=strips * _WORDS,
        piece_count=table.tiles.shape[0],
        wholes=table.wholes,
        volume=streamed.tiling.volume,
        slots=0 if streamed.stats is None else streamed.stats.shape[2],
    )
    streams = pieces.streams(x, streamed.second, streamed.tiling, has_sizes=has_sizes)
    for first in range(0, groups, turns):
        count = min(turns, groups - first)
        schedule.first_turn, schedule.turns, schedule.items = first, count, batch * heads * count // 2
        if selected is not None:
            warps = masks * -(-count // _GROUPS) * strips
            kernel("sm90/block_sparse/select", "sparse_select", device).launch_threads(warps * LANES, schedule)
        function.launch(min(schedule.items, multiprocessors(device)), streams, schedule, params)


def _turns(groups: int, selected_bytes: int, output_bytes: int) -> int:
    """How many groups one launch takes, given the bytes of each. They come in pairs."""
    room = max(SELECTED_BYTES, SELECTED_SHARE * groups * output_bytes)
    return 2 * math.ceil(groups / 2 / math.ceil(groups * selected_bytes / room))
