"""The gradient of block-sparse attention's queries, and the backward preprocess for `sparse_dkdv.py`.

As in the forward, a persistent program owns 64 queries at a time and walks the list of their keys, so no sum is shared
between programs. Shared memory holds the queries, their output's gradient and the steps of keys and values in flight.
L2 bandwidth bounds the speed here too.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.block_sparse.token_list import COUNTS, main_loop, mask_offset, next_work_tile
from tileway.kernels_triton.common.launch import Schedule
from tileway.kernels_triton.common.rows import load_row, load_rows, store_rows
from tileway.kernels_triton.common.softmax import recompute_weights
from tileway.kernels_triton.common.tiles import PART, divide_by_size, part_tokens, unravel, volume_of

SCHEDULE = Schedule(step=64, warps=4, stages=3)


@triton.jit
def _step(acc, operands, tokens, MASKED: tl.constexpr):
    queries, d_rows, row_lse, delta, k, v, batch, head, scale = operands

    # S = Q Kᵀ and dP = dO Vᵀ.
    keys = load_rows(k, batch, head, tokens, queries.shape[1], MASKED)
    values = load_rows(v, batch, head, tokens, queries.shape[1], MASKED)
    scores = tl.dot(queries, tl.trans(keys))
    d_weights = tl.dot(d_rows, tl.trans(values))

    # Recompute P.
    weights = recompute_weights(scores, row_lse[:, None], scale)
    if MASKED:
        weights = tl.where(tokens[None, :] >= 0, weights, 0.0)

    # dQ += dS K.
    d_scores = weights * (d_weights - delta[:, None])
    return tl.dot(d_scores.to(keys.dtype), keys, acc)


@triton.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=["k_sizes"])
def sparse_dq(
    q,
    k,
    v,
    d_out,
    row_stats,  # [batch, heads, seq, 2], written here: each query's lse, and its delta, `d_out · out`
    out,
    lse,
    dq,
    d_mean,  # the gradient of the tile means of q, or None
    scale,
    queue,
    scratch,
    bits,
    q_members,
    q_sizes,
    k_members,
    k_sizes,
    work_tiles,
    heads,
    q_tokens,
    q_tiles,
    k_tiles,
    split,
    mask_batches,
    mask_heads,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
):
    work_tile = next_work_tile(queue)
    while work_tile < work_tiles:
        # Load the queries and their output's gradient.
        batch, head, part = unravel(work_tile, heads, q_tiles << split)
        tile = part >> split
        tokens, _, count = part_tokens(q_members, q_sizes, part, split)
        queries = load_rows(q, batch, head, tokens, DIM)
        d_rows = load_rows(d_out, batch, head, tokens, DIM)

        # The backward preprocess: compute the row statistics, and leave them for the dk/dv kernel.
        lse_index = (batch.to(tl.int64) * q_tokens + tokens) * heads
        row_lse = tl.load(lse + lse_index + head, mask=tokens >= 0, other=0.0)
        delta = tl.sum(d_rows.to(tl.float32) * load_rows(out, batch, head, tokens, DIM).to(tl.float32), 1)
        stats = row_stats + ((batch * heads + head).to(tl.int64) * q_tokens + tokens) * 2
        tl.store(stats, row_lse, mask=tokens >= 0)
        tl.store(stats + 1, delta, mask=tokens >= 0)

        # Sum over the keys that the mask's row chooses.
        row = mask_offset(batch, head, mask_batches, mask_heads, q_tiles, k_tiles), tile, k_tiles
        others = k_members, k_sizes, k_tiles, split
        operands = queries, d_rows, row_lse, delta, k, v, batch, head, scale
        acc = tl.zeros((PART, DIM), tl.float32)
        acc, _is_faulty = main_loop(_step, acc, operands, count > 0, scratch, bits, row, others, STEP, False)

        # Add each query's share of its tile mean's gradient, and store.
        acc *= scale
        if d_mean is not None:
            acc += divide_by_size(load_row(d_mean, batch, head, tile, DIM), q_sizes, tile, volume_of(split))
        store_rows(dq, batch, head, tokens, acc)
        work_tile = next_work_tile(queue)
