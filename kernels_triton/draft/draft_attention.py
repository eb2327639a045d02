"""A drafter's attention over a ring of recent vectors and its own block, in the reference's order of rounding.

A program owns `ROWS` (token, head) pairs of one request. Shared memory holds one group of vectors, which serve as keys
and as values. There are at most three groups, so the latency of fetching them bounds the speed.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import cells
from tileway.kernels_triton.common.scalars import ADDRESS, integers, moved, numbers
from tileway.kernels_triton.common.softmax_parts import advance, empty_softmax

ROWS, GROUP = tl.constexpr(16), tl.constexpr(64)
WARPS, STAGES = 8, 3  # one group ahead, and the positions that mask it
SCALARS = ["positions", "slots", "lo", "last", "sinks"]
RUN_TIME = [*SCALARS, *(f"{name}_form" for name in SCALARS), "positions_row", "tokens", "heads", "slot_count", "window"]


@triton.jit(do_not_specialize=RUN_TIME)
def draft_attention(
    q, out, ring, block, positions: ADDRESS, slots: ADDRESS, lo: ADDRESS, last: ADDRESS, sinks: ADDRESS,
    positions_form, slots_form, lo_form, last_form, sinks_form, positions_row, tokens, heads, slot_count, window,
    scale, DIM: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(tokens * heads, ROWS)
    request, row = tl.program_id(0) // tiles, tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    token, head, channels = (row // heads)[:, None], row % heads, tl.arange(0, DIM)[None, :]
    queries = tl.load(cells(q, request, token, head[:, None], channels), mask=token < tokens, other=0.0)

    slot = integers(slots, slots_form, request)
    oldest, newest = tl.maximum(integers(lo, lo_form, request), 0), integers(last, last_form, request)
    is_sound = (slot >= 0) & (slot < slot_count) & (newest >= -1)
    held = tl.where(is_sound, tl.minimum(newest, window - 1) + 1, 0).to(tl.int32)
    own_positions = moved(positions, slot * positions_row)

    total, top, mass = empty_softmax(ROWS, DIM)
    for first in range(0, held + tokens, GROUP):
        entry = first + tl.arange(0, GROUP)
        in_ring = entry < held
        position = integers(own_positions, positions_form, entry, in_ring)
        is_visible = tl.where(in_ring, (position >= oldest) & (position <= newest), entry < held + tokens)
        of_ring = ring[0] + slot * ring[1] + entry.to(tl.int64) * ring[2]
        of_block = block[0] + request.to(tl.int64) * block[1] + (entry - held).to(tl.int64) * block[2]
        across = channels.to(tl.int64) * tl.where(in_ring, ring[3], block[3])[:, None]
        keys = tl.load(tl.where(in_ring, of_ring, of_block)[:, None] + across, mask=is_visible[:, None], other=0.0)
        scores = tl.where(is_visible[None, :], tl.dot(queries, tl.trans(keys)) * scale, float("-inf"))
        total, top, mass, weights = advance(total, top, mass, scores)
        total = tl.dot(weights.to(keys.dtype), keys, total)

    mass += tl.exp(numbers(sinks, sinks_form, head, float("-inf")) - top)
    result = total / tl.where(is_sound, mass, float("nan"))[:, None]
    tl.store(cells(out, request, token, head[:, None], channels), result, mask=token < tokens)
