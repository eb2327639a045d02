"""The `cubin` route: launchers of the kernels in kernels_cuda/portable/draft/."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tileway.ops.draft.interface import Attention, Markov
from tileway.ops.operands import copy_reason, through_copies
from tileway.runtime.kernel import TYPE_NAMES, kernel, multiprocessors
from tileway.runtime.launch import PER_CALL, Launch, divisor, scalars

ATTENTION, MARKOV = "portable/draft/attention", "portable/draft/markov_logits"

TILE_ROWS, MOST_TILES, SHARES_BYTES, WEIGHTS_BYTES = 8, 12, 71_680, 2432  # as in attention.cu
KEYS_COST = 4  # a block's start and its reading of the keys, in row tiles

BLOCK_TOKENS, REQUESTS, GROUP, GATHERED, REQUEST_BYTES = 128, 96, 8, 32, 512  # as in markov_logits.cu
RESIDENT_BLOCKS = 2
KEPT_SHARE = 0.3  # of L2, for the weights, the logits and their base


def prepare_attention(tensors: Attention, scale: float) -> Callable[[Attention], None]:
    q, ring, positions, slots, lo, last, block, sinks, out = tensors
    copied = [name for name in ("q", "out") if copy_reason(getattr(tensors, name))]
    copied += [name for name in ("ring", "block") if not _has_readable_vectors(getattr(tensors, name))]
    if copied:
        return through_copies(partial(prepare_attention, scale=scale), tensors, copied)
    batch, tokens, heads, _ = q.shape
    tiles = -(-tokens * heads // TILE_ROWS)
    block_tiles = _block_tiles(batch, tiles, multiprocessors(q.device))
    parts = -(-tiles // block_tiles)
    name = f"draft_attention_{TYPE_NAMES[q.dtype]}_{'one' if block_tiles == 1 else 'many'}"
    function = kernel(ATTENTION, name, q.device, shared=SHARES_BYTES + MOST_TILES * WEIGHTS_BYTES, pdl=True)
    launch = Launch(
        function._replace(shared=SHARES_BYTES + block_tiles * WEIGHTS_BYTES),
        batch * parts,
        **dict.fromkeys(Attention._fields, PER_CALL),
        q_strides=q.stride()[:3],
        out_strides=out.stride()[:3],
        ring_slot=ring.stride(0),
        block_batch=block.stride(0),
        positions_slot=positions.stride(0),
        sink_stride=sinks.stride(0),
        position_type=scalars(positions),
        slot_type=scalars(slots),
        lo_type=scalars(lo),
        last_type=scalars(last),
        parts=divisor(parts),
        heads=divisor(heads),
        ring_entry_bytes=2 * ring.stride(1),
        block_token_bytes=2 * block.stride(1),
        tokens=tokens,
        block_tiles=block_tiles,
        slot_count=len(ring),
        scale=scale * math.log2(math.e),
    )
    return lambda each: launch(*map(Tensor.data_ptr, each))


def prepare_markov(tensors: Markov) -> Callable[[Markov], None]:
    base, prev, embed, weight, out = tensors
    (batch, vocabulary), device = base.shape, base.device
    copied = [name for name in ("embed", "weight") if copy_reason(getattr(tensors, name)[None, :, None])]
    copied += [name for name in ("base", "out") if vocabulary > 1 and getattr(tensors, name).stride(1) != 1]
    if copied:
        return through_copies(prepare_markov, tensors, copied)
    blocks = min(-(-vocabulary // BLOCK_TOKENS), RESIDENT_BLOCKS * multiprocessors(device))
    room = max(KEPT_SHARE * torch.cuda.get_device_properties(device).L2_cache_size - base.nbytes - out.nbytes, 0)
    name = f"markov_logits_{TYPE_NAMES[weight.dtype]}_{'few' if batch <= GROUP else 'many'}"
    function = kernel(MARKOV, name, device, shared=REQUESTS * REQUEST_BYTES, pdl=True)
    launch = Launch(
        function._replace(shared=min(-(-batch // GATHERED) * GATHERED, REQUESTS) * REQUEST_BYTES),
        -(-batch // REQUESTS) * blocks,
        **dict.fromkeys(Markov._fields, PER_CALL),
        base_batch=base.stride(0),
        out_batch=out.stride(0),
        embed_row=embed.stride(0),
        weight_row=weight.stride(0),
        prev_type=scalars(prev),
        blocks=divisor(blocks),
        batch=batch,
        vocabulary=vocabulary,
        embed_count=len(embed),
        kept=int(min(room / weight.nbytes, 1) * 0xFFFFFFFF),
    )
    return lambda each: launch(*map(Tensor.data_ptr, each))


def _has_readable_vectors(x: Tensor) -> bool:
    """The step from one key to the next is 32 bits of bytes, which makes a key's address one instruction."""
    return not copy_reason(x[:, :, None]) and x.stride(1) < 1 << 31


def _block_tiles(batch: int, tiles: int, processors: int) -> int:
    """How many of a request's row tiles one block takes, with one block on a processor at a time."""

    def cost(count: int) -> int:
        return -(-batch * -(-tiles // count) // processors) * (count + KEYS_COST)

    return min(range(1, MOST_TILES + 1), key=cost)
