"""The `cubin` route: launchers of draft_attention.cu and markov_logits.cu."""

from __future__ import annotations

import math
from collections.abc import Callable
from ctypes import Structure, c_float, c_int, c_int64, c_uint32
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from tileway.ops.draft.interface import Attention, Markov
from tileway.ops.operands import copy_reason
from tileway.runtime.kernel import TYPE_NAMES, kernel, multiprocessors
from tileway.runtime.replay import Divisor, Replay, Scalars, Strides

T = TypeVar("T", Attention, Markov)

TILE_ROWS, MOST_TILES, SHARES_BYTES, WEIGHTS_BYTES = 8, 12, 71_680, 2432  # as in draft_attention.cu
KEYS_COST = 4  # a block's start and its reading of the keys, in row tiles

BLOCK_TOKENS, REQUESTS, GROUP, GATHERED, REQUEST_BYTES = 128, 96, 8, 32, 512  # as in markov_logits.cu
RESIDENT_BLOCKS = 2
KEPT_SHARE = 0.3  # of L2, for the weights, the logits and their base


class AttentionLayout(Structure):
    """Mirrors the rest of `Params` in draft_params.cuh."""

    _fields_ = (
        *((name, Strides) for name in ("q", "out")),
        *((name, c_int64) for name in ("ring_slot", "block_batch", "positions_slot", "sink_stride")),
        *((name, Scalars) for name in ("positions", "slots", "lo", "last")),
        *((name, Divisor) for name in ("parts", "heads")),
        *((name, c_uint32) for name in ("ring_entry_bytes", "block_token_bytes")),
        *((name, c_int) for name in ("tokens", "block_tiles", "slot_count")),
        ("scale", c_float),
    )


class MarkovLayout(Structure):
    """Mirrors the rest of `Params` in markov_logits.cu."""

    _fields_ = (
        *((name, c_int64) for name in ("base_batch", "out_batch", "embed_row", "weight_row")),
        *(("prev", Scalars), ("blocks", Divisor)),
        *((name, c_int) for name in ("batch", "vocabulary", "embed_count")),
        ("kept", c_uint32),
    )


def prepare_attention(tensors: Attention, scale: float) -> Callable[[Attention], None]:
    q, ring, positions, slots, lo, last, block, sinks, out = tensors
    copied = [name for name in ("q", "out") if copy_reason(getattr(tensors, name))]
    copied += [name for name in ("ring", "block") if not _has_readable_vectors(getattr(tensors, name))]
    if copied:
        return partial(_through_copies, partial(prepare_attention, scale=scale), copied)
    batch, tokens, heads, _ = q.shape
    tiles = -(-tokens * heads // TILE_ROWS)
    block_tiles = _block_tiles(batch, tiles, multiprocessors(q.device))
    parts = -(-tiles // block_tiles)
    layout = AttentionLayout(
        Strides.of(q), Strides.of(out), ring.stride(0), block.stride(0), positions.stride(0), sinks.stride(0),
        *map(Scalars.of, (positions, slots, lo, last)), Divisor.of(parts), Divisor.of(heads),
        2 * ring.stride(1), 2 * block.stride(1), tokens, block_tiles, len(ring), scale * math.log2(math.e),
    )  # fmt: skip
    name = f"draft_attention_{TYPE_NAMES[q.dtype]}_{'one' if block_tiles == 1 else 'many'}"
    function = kernel("portable/draft/attention", name, q.device, shared=SHARES_BYTES + MOST_TILES * WEIGHTS_BYTES)
    launch = Replay(function, batch * parts, len(tensors), layout, SHARES_BYTES + block_tiles * WEIGHTS_BYTES)
    return lambda each: launch(*map(Tensor.data_ptr, each))


def prepare_markov(tensors: Markov) -> Callable[[Markov], None]:
    base, prev, embed, weight, out = tensors
    (batch, vocabulary), device = base.shape, base.device
    copied = [name for name in ("embed", "weight") if copy_reason(getattr(tensors, name)[None, :, None])]
    copied += [name for name in ("base", "out") if vocabulary > 1 and getattr(tensors, name).stride(1) != 1]
    if copied:
        return partial(_through_copies, prepare_markov, copied)
    blocks = min(-(-vocabulary // BLOCK_TOKENS), RESIDENT_BLOCKS * multiprocessors(device))
    room = max(KEPT_SHARE * torch.cuda.get_device_properties(device).L2_cache_size - base.nbytes - out.nbytes, 0)
    layout = MarkovLayout(
        base.stride(0), out.stride(0), embed.stride(0), weight.stride(0), Scalars.of(prev), Divisor.of(blocks),
        batch, vocabulary, len(embed), int(min(room / weight.nbytes, 1) * 0xFFFFFFFF),
    )  # fmt: skip
    name = f"markov_logits_{TYPE_NAMES[weight.dtype]}_{'few' if batch <= GROUP else 'many'}"
    function = kernel("portable/draft/markov_logits", name, device, shared=REQUESTS * REQUEST_BYTES)
    shared = min(-(-batch // GATHERED) * GATHERED, REQUESTS) * REQUEST_BYTES
    launch = Replay(function, -(-batch // REQUESTS) * blocks, len(tensors), layout, shared)
    return lambda each: launch(*map(Tensor.data_ptr, each))


def _has_readable_vectors(x: Tensor) -> bool:
    """The step from one key to the next is 32 bits of bytes, which makes a key's address one instruction."""
    return not copy_reason(x[:, :, None]) and x.stride(1) < 1 << 31


def _block_tiles(batch: int, tiles: int, processors: int) -> int:
    """How many of a request's row tiles one block takes, with one block on a processor at a time."""

    def cost(count: int) -> int:
        return -(-batch * -(-tiles // count) // processors) * (count + KEYS_COST)

    return min(range(1, MOST_TILES + 1), key=cost)


def _through_copies(prepare: Callable[[T], Callable[[T], None]], names: list[str], tensors: T) -> None:
    copies = tensors._replace(**{name: _dense(getattr(tensors, name)) for name in names})
    prepare(copies)(copies)
    if copies.out is not tensors.out:
        tensors.out.copy_(copies.out)


def _dense(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)
