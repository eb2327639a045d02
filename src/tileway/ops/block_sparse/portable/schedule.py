"""Launching a portable attention kernel. It has a block for each stationary group, and needs no scratch memory."""

from __future__ import annotations

import torch
from torch import Tensor

from tileway.ops.block_sparse import int8, tables
from tileway.ops.block_sparse.interface import Mask
from tileway.ops.block_sparse.schedule import (
    Entry,
    Run,
    Stationary,
    Streamed,
    regrouped_fields,
    schedule_fields,
    streamed_tokens,
)
from tileway.runtime.launch import PER_CALL, Launch, addresses, rows

SMALL_CHIPS = {(8, 6), (8, 9), (12, 0), (12, 1)}  # A multiprocessor has 100 KiB of shared memory.


def prepare_forward(entry: Entry, stationary: Stationary, streamed: Streamed, params: dict[str, object]) -> Run:
    """For the forward, which has kernels of its own for small chips and for summaries: see forward.cu."""
    x = streamed.first
    if x.shape[3] == 128 and torch.cuda.get_device_capability(x.device) in SMALL_CHIPS:
        entry = entry._replace(name=f"{entry.name}_narrow")
    if streamed.summaries:
        entry = entry._replace(name=f"{entry.name}_summarized")
    return prepare(entry, stationary, streamed, params)


def prepare(entry: Entry, stationary: Stationary, streamed: Streamed, params: dict[str, object]) -> Run:
    x = streamed.first
    batch, heads, device = x.shape[0], stationary.heads, x.device
    other, groups = tables.schedule(streamed.tiling, device), len(tables.schedule(stationary.tiling, device).tiles)
    schedule = {
        **dict.fromkeys(("order", "bits", "sizes", "stats", "streamed"), PER_CALL),
        **dict.fromkeys(("counter", "selected", "selected_words", "pieces", "wholes", "is_staggered", "is_paced")),
        **schedule_fields(stationary, streamed, other),
        "piece_tiles": other.tiles,
        "piece_count": other.tiles.numel(),
        "first_group": 0,
        "launch_groups": groups,
        "work_tiles": batch * heads * groups,
    }
    pack = int8.prepare(entry, stationary, streamed) if entry.pack else None
    streams = {"packed": pack.fields} if pack else _in_place(x, streamed.second)
    launch = Launch(entry.kernel(x), batch * heads * groups, streams=streams, schedule=schedule, **params)
    order_of = stationary.prepare_order(device)

    def run(first: Tensor, second: Tensor, mask: Mask, stats: Tensor | None, operands: list[int]) -> None:
        tokens = streamed_tokens(other.tokens, mask)
        if pack:
            first, second = pack.run(first, second, mask, tokens)
        order = order_of(mask)
        launch(
            *addresses(first, second, order, mask.bits, mask.sizes, stats, tokens), *regrouped_fields(mask), *operands
        )

    return run


def _in_place(*tensors: Tensor) -> object:
    """The `Streams` of pipeline.cuh."""
    return {"tensors": [rows(x) for x in tensors], "token_bytes": [x.stride(1) * x.element_size() for x in tensors]}
