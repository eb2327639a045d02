"""Launching a Hopper attention kernel, and before it the kernel that selects its pieces."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tileway.ops.block_sparse import tables
from tileway.ops.block_sparse.interface import Mask
from tileway.ops.block_sparse.masks import WORD
from tileway.ops.block_sparse.schedule import Entry, Run, Stationary, Streamed, schedule_fields
from tileway.ops.block_sparse.slots import GROUP
from tileway.ops.block_sparse.sm90.tensor_maps import TensorMaps
from tileway.ops.operands import Output
from tileway.runtime import counters
from tileway.runtime.kernel import LANES, kernel, multiprocessors
from tileway.runtime.launch import PER_CALL, Launch, addresses

SELECT = "sm90/block_sparse/select"
SHARED_BYTES = 227 * 1024
_GROUPS, _WORDS = 8, 8  # of a warp of select.cu
# What select.cu writes grows with the square of the length. Past this, and this share of the output, the groups are
# spread over several launches.
SELECTED_BYTES, SELECTED_SHARE = 8 << 20, 1 / 8


def prepare(entry: Entry, stationary: Stationary, streamed: Streamed, params: dict[str, object]) -> Run:
    """One persistent block stays on each multiprocessor."""
    x, tiling = streamed.first, streamed.tiling
    (batch, _, heads, dim), device, function = x.shape, x.device, entry.kernel(x, SHARED_BYTES)
    other = tables.schedule(tiling, device, has_sizes=streamed.has_sizes)
    first_maps, second_maps = TensorMaps(x, tiling, other.boxes), TensorMaps(streamed.second, tiling, other.boxes)
    streams = {
        "maps": PER_CALL,
        "batch": (first_maps.batch, second_maps.batch),
        "head": (first_maps.head, second_maps.head),
    }

    masks, is_masked = stationary.mask_count, stationary.masks is not None
    groups = len(tables.schedule(stationary.tiling, device).tiles)
    strips = -(-len(other.pieces) // (_WORDS * WORD))
    group_bytes = batch * heads * GROUP * dim * x.element_size()
    step = _groups_at_once(groups, 4 * masks * strips * _WORDS, group_bytes) if is_masked else groups
    schedule = {
        **dict.fromkeys(("counter", "order", "bits", "selected", "sizes", "stats"), PER_CALL),
        **schedule_fields(stationary, streamed, other),
        "pieces": other.pieces,
        "piece_tiles": other.piece_tiles,
        "piece_count": len(other.pieces),
        "wholes": other.wholes,
        "selected_words": strips * _WORDS,
    }

    launches: list[tuple[Launch | None, Launch]] = []
    for first in range(0, groups, step):
        count = min(step, groups - first)
        work_tiles = batch * heads * count // 2
        part = schedule | {"first_group": first, "launch_groups": count, "work_tiles": work_tiles}
        attend = Launch(function, min(work_tiles, multiprocessors(device)), streams=streams, schedule=part, **params)
        launches.append((_select(part, masks * -(-count // _GROUPS) * strips, device) if is_masked else None, attend))
    new_selected = Output(x, (masks, step, strips * _WORDS), torch.int32).new if is_masked else None
    order_of, index = stationary.prepare_order(device), device.index

    def run(first: Tensor, second: Tensor, mask: Mask, stats: Tensor | None, operands: list[int]) -> None:
        order, selected = order_of(mask), new_selected() if new_selected else None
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
