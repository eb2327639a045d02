"""A drafter's attention over a ring buffer of recent vectors and its own block, in the reference's order of rounding.

A program owns `ROWS` (token, head) pairs of one request. Shared memory holds one group of vectors, which serve as keys
and as values. There are at most three groups, so the latency of fetching them bounds the speed.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import element_addresses
from tileway.kernels_triton.common.scalars import ADDRESS, load_floats, load_ints, offset_bytes
from tileway.kernels_triton.common.softmax import init_softmax, online_softmax

ROWS = tl.constexpr(16)
GROUP = tl.constexpr(64)
WARPS = 8
STAGES = 3  # the pipeline fetches one group ahead, and before it the positions that mask it
SCALARS = ["positions", "slots", "lo", "last", "sinks"]
RUN_TIME = [*SCALARS, *(f"{name}_form" for name in SCALARS), "positions_row", "tokens", "heads", "slot_count", "window"]


@triton.jit(do_not_specialize=RUN_TIME)
def draft_attention(
    q,
    out,
    ring,  # [slot_count, window, DIM], followed by its strides
    block,  # [batch, tokens, DIM], followed by its strides
    positions: ADDRESS,
    slots: ADDRESS,
    lo: ADDRESS,
    last: ADDRESS,
    sinks: ADDRESS,
    positions_form,
    slots_form,
    lo_form,
    last_form,
    sinks_form,
    positions_row,  # the bytes between two slots' rows of `positions`
    tokens,
    heads,
    slot_count,
    window,
    scale,
    DIM: tl.constexpr,
):
    # Load the queries.
    tiles = tl.cdiv(tokens * heads, ROWS)
    request = tl.program_id(0) // tiles
    row = tl.program_id(0) % tiles * ROWS + tl.arange(0, ROWS)
    token = (row // heads)[:, None]
    head = row % heads
    channels = tl.arange(0, DIM)[None, :]
    queries = tl.load(element_addresses(q, request, token, head[:, None], channels), mask=token < tokens, other=0.0)

    # Find the request's ring buffer. A slot or a position out of range reads none of it, and makes the rows NaN.
    slot = load_ints(slots, slots_form, request)
    oldest = tl.maximum(load_ints(lo, lo_form, request), 0)
    newest = load_ints(last, last_form, request)
    is_valid = (slot >= 0) & (slot < slot_count) & (newest >= -1)
    filled = tl.where(is_valid, tl.minimum(newest, window - 1) + 1, 0).to(tl.int32)
    own_positions = offset_bytes(positions, slot * positions_row)

    acc, row_max, row_sum = init_softmax(ROWS, DIM)
    for first in range(0, filled + tokens, GROUP):
        # The block's entries follow the ring buffer's, of which only those in the range of positions are visible.
        entry = first + tl.arange(0, GROUP)
        in_ring = entry < filled
        position = load_ints(own_positions, positions_form, entry, in_ring)
        is_visible = tl.where(in_ring, (position >= oldest) & (position <= newest), entry < filled + tokens)

        # Load the group from both tensors at once. The selection is between whole rows of addresses: if it were between
        # their starts, Triton 3.9 would lose their alignment, and the unvectorised load would overflow 99 KiB.
        ring_rows = ring[0] + slot * ring[1] + entry.to(tl.int64) * ring[2]
        block_rows = block[0] + request.to(tl.int64) * block[1] + (entry - filled).to(tl.int64) * block[2]
        ring_ptrs = ring_rows[:, None] + channels.to(tl.int64) * ring[3]
        block_ptrs = block_rows[:, None] + channels.to(tl.int64) * block[3]
        keys = tl.load(tl.where(in_ring[:, None], ring_ptrs, block_ptrs), mask=is_visible[:, None], other=0.0)

        # S = Q Kᵀ, the online softmax, and O += P K.
        scores = tl.where(is_visible[None, :], tl.dot(queries, tl.trans(keys)) * scale, float("-inf"))
        acc, row_max, row_sum, weights = online_softmax(acc, row_max, row_sum, scores)
        acc = tl.dot(weights.to(keys.dtype), keys, acc)

    # Add the sink's weight, normalise, and store.
    row_sum += tl.exp(load_floats(sinks, sinks_form, head, float("-inf")) - row_max)
    result = acc / tl.where(is_valid, row_sum, float("nan"))[:, None]
    tl.store(element_addresses(out, request, token, head[:, None], channels), result, mask=token < tokens)
