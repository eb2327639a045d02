"""The gradients of block-sparse attention's keys and values.

A persistent program owns 64 keys of one tile and head at a time, and walks the list of the queries that chose them,
read from the mask's column. No sum is shared between programs, so the result is repeatable. Shared memory holds the
keys, the values and the steps of queries and output gradients in flight. The two accumulators fill half the registers,
which bounds the step.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.block_sparse.token_list import COUNTS, main_loop, mask_offset, next_work_tile
from tileway.kernels_triton.common.launch import Schedule
from tileway.kernels_triton.common.rows import load_row, load_rows, store_rows
from tileway.kernels_triton.common.softmax import recompute_weights
from tileway.kernels_triton.common.tiles import PART, divide_by_size, part_tokens, unravel, volume_of

SCHEDULE = Schedule(step=32, warps=4, stages=7)  # a step of 64 spills, and is 10% slower on an H100


@triton.jit
def _step(state, operands, tokens, MASKED: tl.constexpr):
    dk_acc, dv_acc = state
    keys, values, q, d_out, head_stats, batch, head, scale = operands

    # Load the queries, their output's gradient and their row statistics.
    queries = load_rows(q, batch, head, tokens, keys.shape[1], MASKED)
    d_rows = load_rows(d_out, batch, head, tokens, keys.shape[1], MASKED)
    stats = head_stats + tokens[:, None] * 2 + tl.arange(0, 2)[None, :]
    if MASKED:  # the rows of padding are zeros, so it adds nothing as long as its weights are finite
        row_lse, delta = tl.split(tl.load(stats, mask=tokens[:, None] >= 0, other=0.0))
    else:
        row_lse, delta = tl.split(tl.load(stats))

    # Recompute Pᵀ, and from it dSᵀ.
    weights = recompute_weights(tl.dot(keys, tl.trans(queries)), row_lse[None, :], scale)
    d_scores = weights * (tl.dot(values, tl.trans(d_rows)) - delta[None, :])

    # dV += Pᵀ dO and dK += dSᵀ Q.
    dv_acc = tl.dot(weights.to(keys.dtype), d_rows, dv_acc)
    dk_acc = tl.dot(d_scores.to(keys.dtype), queries, dk_acc)
    return dk_acc, dv_acc


@triton.jit
def _store_gradient(gradient, acc, d_mean, batch, head, tile, tokens, count, sizes, split):
    if d_mean is not None:
        acc += divide_by_size(load_row(d_mean, batch, head, tile, acc.shape[1]), sizes, tile, volume_of(split))
    # The main loop does not mask the keys that do not exist, since each spoils only its own row.
    store_rows(gradient, batch, head, tokens, tl.where(tl.arange(0, PART)[:, None] < count, acc, 0.0))


@triton.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=["k_sizes"])
def sparse_dkdv(
    q,
    k,
    v,
    d_out,
    row_stats,  # as `sparse_dq.py` leaves them
    dk,
    dv,
    dk_mean,  # the gradient of the tile means of k, or None
    dv_mean,  # the same for v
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
        # Load the keys and values. The work tiles run backwards, so that the longest start first: the small tiles at
        # the video's end have the most extreme means, and so most queries choose them.
        batch, head, part = unravel(work_tiles - 1 - work_tile, heads, k_tiles << split)
        tile = part >> split
        tokens, existing, count = part_tokens(k_members, k_sizes, part, split)
        keys = load_rows(k, batch, head, existing, DIM)
        values = load_rows(v, batch, head, existing, DIM)

        # Sum over the queries that the mask's column chooses.
        head_stats = row_stats + (batch * heads + head).to(tl.int64) * q_tokens * 2
        column = mask_offset(batch, head, mask_batches, mask_heads, q_tiles, k_tiles), tile, k_tiles
        others = q_members, q_sizes, q_tiles, split
        operands = keys, values, q, d_out, head_stats, batch, head, scale
        zeros = tl.zeros((PART, DIM), tl.float32)
        state = zeros, zeros
        state, _is_faulty = main_loop(_step, state, operands, count > 0, scratch, bits, column, others, STEP, True)
        dk_acc, dv_acc = state

        # Add each key's share of its tile mean's gradient, and store.
        _store_gradient(dk, dk_acc * scale, dk_mean, batch, head, tile, tokens, count, k_sizes, split)
        _store_gradient(dv, dv_acc, dv_mean, batch, head, tile, tokens, count, k_sizes, split)
        work_tile = next_work_tile(queue)
