"""Block-sparse attention, read from and written to the model's own token order.

A program owns 64 queries of one tile and head at a time, and runs an online softmax over the list of their keys (see
`token_list.py`). Shared memory holds the queries and the steps of keys and values in flight. Each key is fetched for
only 64 queries, so L2 bandwidth bounds the speed. The epilogue adds the gated coarse row.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.block_sparse.token_list import COUNTS, draw, mask_start, walk
from tileway.kernels_triton.common.launch import Schedule
from tileway.kernels_triton.common.rows import LOG2_E, load_row, load_rows, store_rows
from tileway.kernels_triton.common.softmax_parts import empty_softmax
from tileway.kernels_triton.common.tiles import PART, part_tokens, unravel

SCHEDULE = Schedule(step=64, warps=4, stages=3)


@triton.jit
def _step(sums, operands, tokens, PADDED: tl.constexpr):
    total, top, mass = sums
    queries, k, v, batch, head, rate = operands
    keys = load_rows(k, batch, head, tokens, queries.shape[1], PADDED)
    scores = tl.dot(queries, tl.trans(keys))
    if PADDED:
        scores = tl.where(tokens[None, :] >= 0, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1) * rate)
    weights = tl.exp2(scores * rate - new_top[:, None])
    decay = tl.exp2(top - new_top)
    values = load_rows(v, batch, head, tokens, queries.shape[1], PADDED)
    total = tl.dot(weights.to(values.dtype), values, total * decay[:, None])
    return total, new_top, mass * decay + tl.sum(weights, 1)


@triton.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=["k_sizes"])
def sparse_forward(
    q, k, v, out, bare, lse, gate, gate_number, coarse, scale, NEGATIVE: tl.constexpr,
    queue, scratch, bits, q_members, q_sizes, k_members, k_sizes,
    items, heads, q_tokens, q_tiles, k_tiles, split, mask_batches, mask_heads,
    DIM: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    # Scaling after the maximum saves a multiplication a score, but needs a positive factor: the queries take the sign.
    rate = tl.maximum(tl.abs(scale) * LOG2_E, 1e-30)
    item = draw(queue)
    while item < items:
        batch, head, part = unravel(item, heads, q_tiles << split)
        tile = part >> split
        own, _, present = part_tokens(q_members, q_sizes, part, split)
        queries = load_rows(q, batch, head, own, DIM)
        if NEGATIVE:
            queries = (-queries.to(tl.float32)).to(queries.dtype)
        start = mask_start(batch, head, mask_batches, mask_heads, q_tiles, k_tiles)

        sums, is_faulty = walk(
            _step, empty_softmax(PART, DIM), (queries, k, v, batch, head, rate), present > 0,
            scratch, bits, start, tile, k_members, k_sizes, k_tiles, k_tiles, split, STEP, OF_QUERIES=False,
        )  # fmt: skip
        total, top, mass = sums

        mass = tl.where(mass == 0, 1.0, mass)  # no keys: zeros, and `top` is -inf
        mass = tl.where(is_faulty, float("nan"), mass)
        at = (batch.to(tl.int64) * q_tokens + own) * heads + head
        tl.store(lse + at, (top + tl.log2(mass)) * (1 / LOG2_E), mask=own >= 0)
        total *= (1 / mass)[:, None]
        if bare is not None:
            store_rows(bare, batch, head, own, total)
        if gate is not None:
            total += load_rows(gate, batch, head, own, DIM).to(tl.float32) * load_row(coarse, batch, head, tile, DIM)
        elif coarse is not None:
            total += gate_number * load_row(coarse, batch, head, tile, DIM)
        store_rows(out, batch, head, own, total)
        item = draw(queue)
