"""Attention between regrouped blocks, in which each block that is skipped enters the softmax as one key.

A program owns one block of 64 queries of one head, and walks that block's ranking of the key blocks. It gathers the
keys of the first `exact` blocks through their token table, and then the summaries of the rest, 64 at a time. Shared
memory holds the queries and the steps of keys and values in flight. Each key is fetched for only 64 queries, so L2
bandwidth bounds the speed.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.launch import Schedule
from tileway.kernels_triton.common.rows import load_rows, store_rows
from tileway.kernels_triton.common.softmax import finish_softmax, init_softmax, online_softmax
from tileway.kernels_triton.common.tiles import PART, unravel

# A block's number, its tokens and their rows are three loads in a chain, which four stages fetch one step ahead.
SCHEDULE = Schedule(step=PART.value, warps=4, stages=4)
COUNTS = ("first", "rows", "exact", "heads", "kv_heads", "q_blocks", "k_blocks")


@triton.jit
def _step(state, queries, k, v, batch, head, indices, bias, scale):
    """Adds these rows of `k` and `v` to the softmax. An index of -1, or a bias of -inf, stands for no key."""
    acc, row_max, row_sum = state

    # S = Q Kᵀ.
    keys = load_rows(k, batch, head, indices, queries.shape[1])
    scores = tl.dot(queries, tl.trans(keys)) * scale + bias[None, :]
    scores = tl.where(bias[None, :] == float("-inf"), float("-inf"), scores)

    # Update the online softmax, and O += P V.
    acc, row_max, row_sum, weights = online_softmax(acc, row_max, row_sum, scores)
    values = load_rows(v, batch, head, indices, queries.shape[1])
    return tl.dot(weights.to(values.dtype), values, acc), row_max, row_sum


@triton.jit(do_not_specialize=COUNTS)
def summarised_forward(
    q,
    k,
    v,
    out,
    k_means,  # one row for each key block
    v_means,
    log_sizes,  # fp32 `[batch, kv_heads, k_blocks]`, -inf for an empty block
    q_slots,  # int32 `[batch, heads, q_blocks, 64]`: each slot's token, or -1
    k_slots,  # the same for the keys
    order,  # int64 `[batch, heads, rows, k_blocks]`: the key blocks, best first
    scale,
    first,  # the first query block of each head in this launch
    rows,  # how many query blocks of each head the launch takes
    exact,  # how many key blocks a query block attends to key by key
    heads,
    kv_heads,
    q_blocks,
    k_blocks,
    DIM: tl.constexpr,
):
    # Load the queries.
    batch, head, row = unravel(tl.program_id(0), heads, rows)
    kv_head, slots = head // (heads // kv_heads), tl.arange(0, PART)
    q_block = (batch.to(tl.int64) * heads + head) * q_blocks + first + row
    tokens = tl.load(q_slots + q_block * PART + slots)
    queries = load_rows(q, batch, head, tokens, DIM)
    order += tl.program_id(0).to(tl.int64) * k_blocks
    first_k_block = (batch.to(tl.int64) * kv_heads + kv_head) * k_blocks
    state = init_softmax(PART, DIM)

    # Attend to the keys of the blocks that are taken.
    for rank in range(exact):
        members = tl.load(k_slots + (first_k_block + tl.load(order + rank)) * PART + slots)
        padding = tl.where(members >= 0, 0.0, float("-inf"))
        state = _step(state, queries, k, v, batch, kv_head, members, padding, scale)

    # Attend to the summaries of the others. They are too few to be worth a pipeline's shared memory.
    for start in tl.range(exact, k_blocks, PART, num_stages=1):
        blocks = tl.load(order + start + slots, mask=start + slots < k_blocks, other=-1).to(tl.int32)
        log_size = tl.load(log_sizes + first_k_block + blocks, mask=blocks >= 0, other=float("-inf"))
        state = _step(state, queries, k_means, v_means, batch, kv_head, blocks, log_size, scale)

    # Normalise and store.
    acc, row_max, row_sum = state
    store_rows(out, batch, head, tokens, finish_softmax(acc, row_max, row_sum)[0])
