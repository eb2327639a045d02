"""Launching the pack pass, which quantises keys and values for the 8-bit kernels: see int8_pack.cuh."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tileway.ops.block_sparse import mask_kernels, tables
from tileway.ops.block_sparse.interface import Mask
from tileway.ops.block_sparse.masks import words
from tileway.ops.block_sparse.schedule import Entry, Stationary, Streamed
from tileway.ops.block_sparse.slots import GROUP, QUARTER
from tileway.ops.operands import Output
from tileway.runtime.launch import PER_CALL, Launch, addresses, rows

_PASSES = ("statistics", "pack")
_TAIL_BYTES = 4 * 128  # of a PackedGroup, beside its keys and values
# A head is shared by a block for so many groups, up to a limit, since every block merges the statistics of all.
_GROUPS_PER_PART, _MOST_PARTS = 16, 64


class Pack(NamedTuple):
    fields: dict[str, object]  # of `Packed` (int8_softmax.cuh), whose two addresses are those of what `run` returns
    run: Callable[[Tensor, Tensor, Mask, Tensor], tuple[Tensor, Tensor]]  # of k, v, the mask and the slots' tokens


def prepare(entry: Entry, stationary: Stationary, streamed: Streamed) -> Pack:
    assert entry.pack is not None
    k, v, tiling, *_ = streamed
    (batch, _, heads, dim), table = k.shape, tables.schedule(tiling, k.device)
    groups = len(table.tokens)
    parts = min(-(-groups // _GROUPS_PER_PART), _MOST_PARTS)
    summary_groups = streamed.summaries.groups if streamed.summaries else 0
    summaries = Output(k, (batch, summary_groups * GROUP, heads, dim)).meta
    tokens_head = groups * GROUP if streamed.summaries else 0
    params = {
        "k": (rows(k), rows(summaries)),
        "v": (rows(v), rows(summaries)),
        **dict.fromkeys(("tokens", "sizes", "choosers", "partials", "groups", "channels"), PER_CALL),
        "tiles": table.tiles,
        "heads": heads,
        "parts": parts,
        "slots": groups * GROUP,
        "summary_quarters": summary_groups * GROUP // QUARTER,
        "tokens_batch": (heads * tokens_head or groups * GROUP) if streamed.token_tables > 1 else 0,
        "tokens_head": tokens_head,
        **stationary.mask_strides,
        "tile_count": tiling.num_tiles,
        "volume": tiling.volume,
    }
    kernels = (entry._replace(cubin=entry.pack, name=f"{entry.name}_{each}").kernel(k) for each in _PASSES)
    measure, pack = (Launch(kernel, batch * heads * parts, **params) for kernel in kernels)
    new_partials = Output(k, (batch, heads, parts, 2 * dim + 1), torch.float32).new
    new_groups = Output(k, (batch, heads, groups, 2 * GROUP * dim + _TAIL_BYTES), torch.uint8).new
    new_channels = Output(k, (batch, heads, 2 * dim + 4), torch.float32).new
    transpose = None
    if stationary.masks is not None and not streamed.summaries:
        shape = *stationary.masks, stationary.tiling.num_tiles, words(tiling.num_tiles)
        transpose = mask_kernels.prepare_transpose(k.new_empty(shape, dtype=torch.int32), tiling.num_tiles)

    def run(k: Tensor, v: Tensor, mask: Mask, tokens: Tensor) -> tuple[Tensor, Tensor]:
        # A tile that no query selects may hold anything, so it must enter no mean and no scale.
        choosers = transpose(mask.bits)[1] if transpose and mask.bits is not None else None
        partials, packed, channels = new_partials(), new_groups(), new_channels()
        k_means, v_means = (None, None) if mask.regrouped is None else mask.regrouped.summaries
        operands = addresses(k, k_means, v, v_means, tokens, mask.sizes, choosers, partials, packed, channels)
        measure(*operands)
        pack(*operands)
        return packed, channels

    return Pack({"groups": PER_CALL, "channels": PER_CALL, "heads": heads, "head_groups": groups}, run)
