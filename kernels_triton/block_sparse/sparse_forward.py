"""Block-sparse attention, read from and written to the model's own token order.

A persistent program owns 64 queries of one tile and head at a time, and runs an online softmax over the list of their
keys (see `token_list.py`). Shared memory holds the queries and the steps of keys and values in flight. Each key is
fetched for only 64 queries, so L2 bandwidth bounds the speed. The epilogue adds the gated coarse row.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.block_sparse.token_list import COUNTS, main_loop, mask_offset, next_work_tile
from tileway.kernels_triton.common.launch import Schedule
from tileway.kernels_triton.common.rows import load_row, load_rows, store_rows
from tileway.kernels_triton.common.softmax import exp_below_max, init_softmax, log_sum_exp, positive_scale
from tileway.kernels_triton.common.tiles import PART, part_tokens, unravel

SCHEDULE = Schedule(step=64, warps=4, stages=3)
KEY_COUNTS = ("k_tokens", "group", "key_mask_batch_stride", "key_mask_stride")


@triton.jit
def _step(state, operands, tokens, MASKED: tl.constexpr):
    acc, row_max, row_sum = state
    queries, k, v, batch, head, scale = operands

    # S = Q Kᵀ.
    keys = load_rows(k, batch, head, tokens, queries.shape[1], MASKED)
    scores = tl.dot(queries, tl.trans(keys))
    if MASKED:
        scores = tl.where(tokens[None, :] >= 0, scores, float("-inf"))

    # Update the online softmax, whose maximum is that of the unscaled scores.
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    weights = exp_below_max(scores, new_max[:, None], scale)
    rescale = exp_below_max(row_max, new_max, scale)

    # O += P V.
    values = load_rows(v, batch, head, tokens, queries.shape[1], MASKED)
    acc = tl.dot(weights.to(values.dtype), values, acc * rescale[:, None])
    return acc, new_max, row_sum * rescale + tl.sum(weights, 1)


@triton.jit(do_not_specialize=COUNTS + KEY_COUNTS, do_not_specialize_on_alignment=["k_sizes", "key_mask"])
def sparse_forward(
    q,
    k,
    v,
    out,
    ungated,  # takes the output before the coarse row is added, or is None
    lse,
    gate,  # None if the gate is `gate_number`
    gate_number,
    coarse,  # one row for each tile of queries, or None if there is no gate
    scale,
    NEGATIVE: tl.constexpr,  # whether `scale` is negative
    k_tokens,
    group,  # how many query heads share a KV head, which is 1 with `bits`
    key_mask,  # bool `[batch, k_tokens]`, or None if no key is hidden
    key_mask_batch_stride,
    key_mask_stride,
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
    scale = positive_scale(scale)
    work_tile = next_work_tile(queue)
    while work_tile < work_tiles:
        # Load the queries.
        batch, head, part = unravel(work_tile, heads, q_tiles << split)
        tile = part >> split
        tokens, _, count = part_tokens(q_members, q_sizes, part, split)
        queries = load_rows(q, batch, head, tokens, DIM)
        if NEGATIVE:
            queries = (-queries.to(tl.float32)).to(queries.dtype)

        # Attend to the keys that the mask's row chooses.
        row = mask_offset(batch, head, mask_batches, mask_heads, q_tiles, k_tiles), tile, k_tiles
        others = k_members, k_sizes, k_tiles, split
        key_row = batch.to(tl.int64) * key_mask_batch_stride, key_mask_stride, k_tokens
        kv_head = head // group if bits is None else head
        operands = queries, k, v, batch, kv_head, scale
        state = init_softmax(PART, DIM)
        state, is_faulty = main_loop(
            _step, state, operands, count > 0, scratch, bits, row, others, STEP, False, key_mask, key_row
        )
        acc, row_max, row_sum = state

        # Normalise. A row with no keys gets zeros and an lse of -inf, and one that met a bad size gets NaN.
        row_sum = tl.where(row_sum == 0, 1.0, row_sum)
        row_sum = tl.where(is_faulty, float("nan"), row_sum)
        lse_index = (batch.to(tl.int64) * q_tokens + tokens) * heads + head
        tl.store(lse + lse_index, log_sum_exp(row_max, row_sum, scale), mask=tokens >= 0)
        acc *= (1 / row_sum)[:, None]

        # Add the gated coarse row, and store.
        if ungated is not None:
            store_rows(ungated, batch, head, tokens, acc)
        if gate is not None:
            acc += load_rows(gate, batch, head, tokens, DIM).to(tl.float32) * load_row(coarse, batch, head, tile, DIM)
        elif coarse is not None:
            acc += gate_number * load_row(coarse, batch, head, tile, DIM)
        store_rows(out, batch, head, tokens, acc)
        work_tile = next_work_tile(queue)
