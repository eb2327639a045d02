"""Launching a Hopper attention kernel, and before it the kernel that selects its pieces."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tileway.ops.block_sparse import int8, tables
from tileway.ops.block_sparse.interface import Mask
from tileway.ops.block_sparse.masks import WORD
from tileway.ops.block_sparse.schedule import (
    Entry,
    Run,
    Stationary,
    Streamed,
    regrouped_fields,
    schedule_fields,
    streamed_tokens,
)
from tileway.ops.block_sparse.slots import GROUP
from tileway.ops.block_sparse.sm90 import trios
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


def prepare_full_forward(entry: Entry, stationary: Stationary, streamed: Streamed, params: dict[str, object]) -> Run:
    """The 16-bit forward has a second kernel, for large launches."""
    if trios.are_faster(stationary, streamed):
        return TRIO_FORWARD.prepare(stationary, streamed, **params)
    return prepare(entry, stationary, streamed, params)


def prepare(
    entry: Entry, stationary: Stationary, streamed: Streamed, params: dict[str, object], *, is_trio: bool = False
) -> Run:
    """One persistent block stays on each multiprocessor."""
    x, tiling = streamed.first, streamed.tiling
    (batch, _, _, dim), heads, device, function = x.shape, stationary.heads, x.device, entry.kernel(x, SHARED_BYTES)
    other = tables.schedule(tiling, device, has_sizes=streamed.has_sizes)
    pack = int8.prepare(entry, stationary, streamed) if entry.pack else None
    streams, streams_of = ({"packed": pack.fields}, addresses) if pack else _tensor_maps(streamed, other)

    masks, is_masked = stationary.mask_count, stationary.masks is not None
    groups = len(tables.schedule(stationary.tiling, device).tiles)
    strips = -(-len(other.pieces) // (_WORDS * WORD))
    group_bytes = batch * heads * GROUP * dim * x.element_size()
    size = trios.TRIO if is_trio else 2
    step = _groups_at_once(groups, size, 4 * masks * strips * _WORDS, group_bytes) if is_masked else groups
    schedule = {
        **dict.fromkeys(("counter", "order", "bits", "selected", "sizes", "stats", "streamed"), PER_CALL),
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
        work_tiles = batch * heads * -(-count // size)
        part = schedule | {"first_group": first, "launch_groups": count, "work_tiles": work_tiles}
        part["is_staggered"] = is_trio and trios.are_staggered(stationary, streamed, work_tiles)
        part["is_paced"] = part["is_staggered"] and trios.are_paced(streamed)
        attend = Launch(function, min(work_tiles, multiprocessors(device)), streams=streams, schedule=part, **params)
        launches.append((_select(part, masks * -(-count // _GROUPS) * strips, device) if is_masked else None, attend))
    new_selected = Output(x, (masks, step, strips * _WORDS), torch.int32).new if is_masked else None
    order_of = trios.prepare_order(stationary, streamed) if is_trio else stationary.prepare_order(device)
    index, has_tables = device.index, streamed.token_tables > 0

    def run(first: Tensor, second: Tensor, mask: Mask, stats: Tensor | None, operands: list[int]) -> None:
        tokens = streamed_tokens(other.tokens, mask)
        if pack:
            first, second = pack.run(first, second, mask, tokens)
        order, selected = order_of(mask), new_selected() if new_selected else None
        of_streams = streams_of(first, second)
        tensors = order, mask.bits, selected, mask.sizes, stats, tokens if has_tables else None
        of_schedule = counters.address(index, 2), *addresses(*tensors), *regrouped_fields(mask)
        for select, attend in launches:
            if select:
                select(*of_schedule)
            attend(*of_streams, *of_schedule, *operands)

    return run


TRIO_FORWARD = Entry("sm90/block_sparse/trio_forward", "trio_forward", partial(prepare, is_trio=True))


def _tensor_maps(streamed: Streamed, table: tables.Schedule) -> tuple[object, Callable[..., Sequence[object]]]:
    """The `Streams` of streams.cuh, and what gives its values for a call's two tensors."""
    first, second = (TensorMaps(x, streamed.tiling, table.boxes) for x in streamed[:2])
    fields = {"maps": PER_CALL, "batch": (first.batch, second.batch), "head": (first.head, second.head)}
    return fields, lambda x, y: (first.at(x.data_ptr()) + second.at(y.data_ptr()),)


def _select(schedule: dict[str, object], warps: int, device: torch.device) -> Launch:
    function = kernel(SELECT, "sparse_select", device)
    return Launch(function, function.blocks(warps * LANES), schedule=schedule)


def _groups_at_once(groups: int, size: int, selected_bytes: int, output_bytes: int) -> int:
    """How many groups one launch takes, given the bytes of each. They come in work tiles of `size`."""
    room = max(SELECTED_BYTES, SELECTED_SHARE * groups * output_bytes)
    return min(groups, size * math.ceil(groups / size / math.ceil(groups * selected_bytes / room)))
