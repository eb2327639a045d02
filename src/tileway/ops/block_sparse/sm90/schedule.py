"""Launching a persistent kernel that holds one side of the attention stationary and streams the other past it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tileway.ops.block_sparse import mask_kernels, tables
from tileway.ops.block_sparse.interface import Mask
from tileway.ops.block_sparse.masks import WORD, words
from tileway.ops.block_sparse.slots import GROUP
from tileway.ops.block_sparse.sm90.tensor_maps import TensorMaps
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.operands import Output
from tileway.runtime import counters
from tileway.runtime.kernel import LANES, TYPE_NAMES, kernel, multiprocessors
from tileway.runtime.launch import PER_CALL, Launch, addresses

SELECT = "sm90/block_sparse/select"
SHARED_BYTES = 227 * 1024
_GROUPS, _WORDS = 8, 8  # of a warp of select.cu
# What select.cu writes grows with the square of the length. Past this, and this share of the output, the groups are
# spread over several launches.
SELECTED_BYTES, SELECTED_SHARE = 8 << 20, 1 / 8


class Entry(NamedTuple):
    """A kernel, without the dtype and head size that end its name."""

    cubin: str
    name: str


class Stationary(NamedTuple):
    tiling: Tiling
    masks: tuple[int, int] | None = None  # The batch and heads of the bit rows, if there are any.
    has_counts: bool = False


class Streamed(NamedTuple):
    first: Tensor
    second: Tensor
    tiling: Tiling
    has_sizes: bool = False


Run = Callable[[Tensor, Tensor, Mask, Tensor | None, list[int]], None]
"""Takes the two streamed tensors, the stationary side's mask, the statistics, and the addresses of the `Params`."""


def prepare(entry: Entry, stationary: Stationary, streamed: Streamed, /, **params: object) -> Run:
    """One block stays on each multiprocessor. The streamed tensors must be readable in place."""
    x, tiling = streamed.first, streamed.tiling
    (batch, _, heads, dim), device = x.shape, x.device
    function = kernel(entry.cubin, f"{entry.name}_{TYPE_NAMES[x.dtype]}_{dim}", device, shared=SHARED_BYTES)
    own, other = (
        tables.schedule(stationary.tiling, device),
        tables.schedule(tiling, device, has_sizes=streamed.has_sizes),
    )
    first_maps, second_maps = TensorMaps(x, tiling, other.boxes), TensorMaps(streamed.second, tiling, other.boxes)
    streams = {
        "maps": PER_CALL,
        "batch": (first_maps.batch, second_maps.batch),
        "head": (first_maps.head, second_maps.head),
    }

    (mask_batches, mask_heads), is_masked = stationary.masks or (1, 1), stationary.masks is not None
    masks, groups, rows = mask_batches * mask_heads, len(own.tiles), stationary.tiling.num_tiles
    strips = -(-len(other.pieces) // (_WORDS * WORD))
    group_bytes = batch * heads * GROUP * dim * x.element_size()
    step = _groups_at_once(groups, 4 * masks * strips * _WORDS, group_bytes) if is_masked else groups
    schedule = {
        **dict.fromkeys(("counter", "order", "bits", "selected", "sizes", "stats"), PER_CALL),
        "tokens": own.tokens,
        "tiles": own.tiles,
        "pieces": other.pieces,
        "piece_tiles": other.piece_tiles,
        "heads": heads,
        "groups": groups,
        "masks": masks,
        "mask_batch": mask_heads if mask_batches > 1 else 0,
        "mask_head": mask_heads > 1,
        "rows": rows,
        "words": words(tiling.num_tiles),
        "selected_words": strips * _WORDS,
        "piece_count": len(other.pieces),
        "wholes": other.wholes,
        "volume": tiling.volume,
        "slots": other.tokens.numel(),
    }

    launches: list[tuple[Launch | None, Launch]] = []
    for first in range(0, groups, step):
        count = min(step, groups - first)
        work_tiles = batch * heads * count // 2
        part = schedule | {"first_group": first, "launch_groups": count, "work_tiles": work_tiles}
        attend = Launch(function, min(work_tiles, multiprocessors(device)), streams=streams, schedule=part, **params)
        launches.append((_select(part, masks * -(-count // _GROUPS) * strips, device) if is_masked else None, attend))
    new_selected = Output(x, (masks, step, strips * _WORDS), torch.int32).new if is_masked else None
    longest_first = mask_kernels.prepare_order(masks, rows, own.tiles) if stationary.has_counts else None
    index = device.index

    def run(first: Tensor, second: Tensor, mask: Mask, stats: Tensor | None, operands: list[int]) -> None:
        order = longest_first(mask.counts) if longest_first and mask.counts is not None else None
        selected = new_selected() if new_selected else None
        maps = first_maps.at(first.data_ptr()) + second_maps.at(second.data_ptr())
        of_schedule = counters.address(index, 1), *addresses(order, mask.bits, selected, mask.sizes, stats)
        for select, attend in launches:
            if select:
                select(*of_schedule)
            attend(maps, *of_schedule, *operands)

    return run


def _select(schedule: dict[str, object], warps: int, device: torch.device) -> Launch:
    function = kernel(SELECT, "sparse_select", device)
    return Launch(function, function.blocks(warps * LANES), schedule=schedule)


def _groups_at_once(groups: int, selected_bytes: int, output_bytes: int) -> int:
    """How many groups one launch takes, given the bytes of each. They come in pairs."""
    room = max(SELECTED_BYTES, SELECTED_SHARE * groups * output_bytes)
    return 2 * math.ceil(groups / 2 / math.ceil(groups * selected_bytes / room))
