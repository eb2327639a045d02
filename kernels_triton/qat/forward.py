"""Attention with fake-quantised weights, on q, k and v that are already quantised.

A program owns `QUERIES` queries of one head and at most 128 columns of their output, and runs an online softmax over
`KEYS` keys at a time. Shared memory holds the queries and the steps of keys and values in flight. Arithmetic on the
weights bounds the speed, not the matmuls.

`LONG` masks only the last step. It changes no bit: the source fixes the order of each sum, whatever layout Triton
picks, and the launch forbids fused multiply-adds other than those written here.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import store_rows
from tileway.kernels_triton.common.softmax import exp_below_max, init_softmax, log_sum_exp, positive_scale
from tileway.kernels_triton.qat.dense import LENGTHS, head_of, key_limit, load_tile, mark_padding, own_block
from tileway.kernels_triton.qat.nvfp4 import GROUP, quantize_weights, weight_scale

WIDTH = tl.constexpr(128)  # two accumulators of 256 columns fit neither registers nor tensor memory


@triton.jit
def _key_order(KEYS: tl.constexpr, LANES: tl.constexpr):
    """`LANES` threads hold a row of scores, two columns each in turn. In this order of keys each holds whole groups."""
    column = tl.arange(0, KEYS)
    run = column // (GROUP * LANES)
    pair = column // (2 * LANES) % (GROUP // 2)
    lane = column // 2 % LANES
    return (run * LANES + lane) * GROUP + pair * 2 + column % 2


@triton.jit
def _by_groups(x, LANES: tl.constexpr):
    """Reshapes scores in the order of `_key_order`, so that a group spans axes 2 and 4."""
    return tl.reshape(x, (x.shape[0], x.shape[1] // (GROUP * LANES), GROUP // 2, LANES, 2))


@triton.jit
def _row_sums(x, LANES: tl.constexpr):
    """Sums each row as a tree of sums of two, which have only one order. Each thread's own columns come first."""
    ROWS: tl.constexpr = x.shape[0]
    x = tl.sum(tl.reshape(x, (ROWS, x.shape[1] // (2 * LANES), LANES, 2)), 3)
    for _ in tl.static_range(6):
        if x.shape[1] > 1:
            x = tl.sum(tl.reshape(x, (ROWS, x.shape[1] // 2, 2, LANES)), 2)
    for _ in tl.static_range(2):
        if x.shape[2] > 1:
            x = tl.sum(tl.reshape(x, (ROWS, 1, x.shape[2] // 2, 2)), 3)
    return tl.reshape(x, (ROWS,))


@triton.jit
def _step(state, operands, start, KEYS: tl.constexpr, LANES: tl.constexpr, TRAINS: tl.constexpr, MASKED: tl.constexpr):
    acc, high_precision_acc, row_max, row_sum = state
    queries, k_head, v_head, limit, scale = operands
    DIM: tl.constexpr = queries.shape[1]

    # S = Q Kᵀ.
    order = _key_order(KEYS, LANES)
    scores = tl.dot(queries, tl.trans(load_tile(k_head, start, order, DIM, DIM, MASKED)))
    if MASKED:
        scores = tl.where(order[None, :] < (limit - start)[:, None], scores, float("-inf"))

    # Update the online softmax. The row's maximum comes by way of each group's, which also gives the group's scale.
    group_max = tl.max(tl.max(_by_groups(scores, LANES), 4), 2)
    new_max = tl.maximum(row_max, tl.max(tl.max(group_max, 1), 1))
    rescale = exp_below_max(row_max, new_max, scale)
    weights = exp_below_max(scores, new_max[:, None], scale)

    # Quantise the weights. The row's sum takes them unquantised.
    scales = weight_scale(exp_below_max(group_max, new_max[:, None, None], scale))
    quantized = tl.reshape(quantize_weights(_by_groups(weights, LANES), scales[:, :, None, :, None]), weights.shape)
    row_sum = tl.fma(row_sum, rescale, _row_sums(weights, LANES))

    # O += fq(P) V, and for the backward O' += P V.
    values = load_tile(v_head, start, order, DIM, acc.shape[1], MASKED)
    quantized = quantized.to(values.dtype)
    weights = weights.to(values.dtype)
    acc *= rescale[:, None]
    if TRAINS:
        high_precision_acc = tl.dot(weights, values, high_precision_acc * rescale[:, None])
    acc = tl.dot(quantized, values, acc)
    return acc, high_precision_acc, new_max, row_sum


@triton.jit
def _from_column(x, column):
    """Moves a tensor that `launch.strided` packed, so that its rows begin at `column`."""
    return x[0] + column, x[1], x[2], x[3]


@triton.jit(do_not_specialize=LENGTHS)
def qat_forward(
    q,  # negated if `scale` is negative
    k,
    v,
    out,
    high_precision,  # takes O', the output with unquantised weights, or is None
    lse,
    max_score,  # takes each row's largest score, scale included
    scale,
    heads,
    q_tokens,
    k_tokens,
    causal,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    LANES: tl.constexpr,
    LONG: tl.constexpr,
):
    TRAINS: tl.constexpr = high_precision is not None
    STRIPS: tl.constexpr = (DIM + WIDTH - 1) // WIDTH

    # Load the queries. The blocks run backwards, since the last queries of a causal call take longest.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    batch, head, first = own_block(index // STRIPS, heads, q_tokens, QUERIES)
    column = index % STRIPS * WIDTH
    tokens = mark_padding(first + tl.arange(0, QUERIES), q_tokens)
    limit = key_limit(first + tl.arange(0, QUERIES), k_tokens, causal)
    scale = positive_scale(scale)
    queries = load_tile(head_of(q, batch, head, heads, q_tokens, DIM), first, tl.arange(0, QUERIES), DIM, DIM)
    k_head = head_of(k, batch, head, heads, k_tokens, DIM)
    v_head = head_of(v + column, batch, head, heads, k_tokens, DIM)

    # Walk the keys. With `LONG` the whole steps run with no mask, and then the rest, if any, with one.
    acc, row_max, row_sum = init_softmax(QUERIES, DIM // STRIPS)
    state = acc, tl.zeros_like(acc), row_max, row_sum
    operands = queries, k_head, v_head, limit, scale
    end = key_limit(first + QUERIES - 1, k_tokens, causal)
    if LONG:
        end = k_tokens // KEYS * KEYS
    for start in range(0, end, KEYS):
        state = _step(state, operands, start, KEYS, LANES, TRAINS, MASKED=not LONG)
    if LONG:
        for start in tl.range(end, k_tokens, KEYS, num_stages=1):
            state = _step(state, operands, start, KEYS, LANES, TRAINS, MASKED=True)
    acc, high_precision_acc, row_max, row_sum = state

    # Store the row statistics and the normalised outputs.
    lse_index = (batch.to(tl.int64) * q_tokens + tokens) * heads + head
    tl.store(lse + lse_index, log_sum_exp(row_max, row_sum, scale), mask=(tokens >= 0) & (column == 0))
    tl.store(max_score + lse_index, row_max * scale, mask=(tokens >= 0) & (column == 0))
    inverse_sum = (1 / row_sum)[:, None]
    store_rows(_from_column(out, column), batch, head, tokens, acc * inverse_sum)
    if TRAINS:
        store_rows(_from_column(high_precision, column), batch, head, tokens, high_precision_acc * inverse_sum)
