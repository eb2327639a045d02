"""The backward of QAT attention, as three kernels: the preprocess, dq, and dk with dv.

The preprocess computes what the other two need to know of each query, once, so that no tile size can change it. It
leaves `row_stats`, which is fp32 `[batch, heads, blocks, STATS, STATS_BLOCK]`. Padding gets finite values.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import load_rows, store_rows
from tileway.kernels_triton.common.softmax import LOG2_E
from tileway.kernels_triton.qat.dense import LENGTHS, head_of, key_limit, load_tile, mark_padding, own_block
from tileway.kernels_triton.qat.nvfp4 import GROUP, quantize_weights, weight_scale

STATS_BLOCK = tl.constexpr(64)  # how many queries a block of `row_stats` holds
STATS = tl.constexpr(4)
# These are the offsets of the statistics within a block.
LSE_LOG2 = tl.constexpr(0)  # the lse in base 2
DELTA = tl.constexpr(STATS_BLOCK.value)  # `d_out · O'`
GAIN = tl.constexpr(2 * STATS_BLOCK.value)  # the factor by which dv multiplies a weight before it quantises it
INVERSE_GAIN = tl.constexpr(3 * STATS_BLOCK.value)


@triton.jit
def stats_of(row_stats, batch, head, first, heads, q_tokens, COUNT: tl.constexpr):
    """Returns the addresses of the first statistic of `COUNT` queries. `first` is a multiple of `COUNT`."""
    block = (batch * heads + head).to(tl.int64) * tl.cdiv(q_tokens, STATS_BLOCK) + first // STATS_BLOCK
    block_start = row_stats + block * (STATS * STATS_BLOCK)
    return block_start + first // COUNT % (STATS_BLOCK // COUNT) * COUNT + tl.arange(0, COUNT)


@triton.jit(do_not_specialize=LENGTHS, do_not_specialize_on_alignment=["lse", "unit_score"])
def qat_backward_preprocess(d_out, high_precision, lse, unit_score, row_stats, heads, q_tokens, DIM: tl.constexpr):
    """A program owns one block of queries of one head. Reading their rows bounds it.

    `unit_score` holds, for each query, the score whose weight dv quantises as 1.
    """
    batch, head, first = own_block(tl.program_id(0), heads, q_tokens, STATS_BLOCK)
    tokens = mark_padding(first + tl.arange(0, STATS_BLOCK), q_tokens)
    lse_index = (batch.to(tl.int64) * q_tokens + tokens) * heads + head
    lse_log2 = tl.load(lse + lse_index, mask=tokens >= 0, other=0.0) * LOG2_E
    gain_log2 = lse_log2 - tl.load(unit_score + lse_index, mask=tokens >= 0, other=0.0) * LOG2_E
    d_rows = load_rows(d_out, batch, head, tokens, DIM).to(tl.float32)

    stats = stats_of(row_stats, batch, head, first, heads, q_tokens, STATS_BLOCK)
    tl.store(stats + LSE_LOG2, lse_log2)
    tl.store(stats + DELTA, tl.sum(d_rows * load_rows(high_precision, batch, head, tokens, DIM).to(tl.float32), 1))
    tl.store(stats + GAIN, tl.exp2(gain_log2))
    tl.store(stats + INVERSE_GAIN, tl.exp2(-gain_log2))


@triton.jit
def _dq_step(acc, operands, start, MASKED: tl.constexpr):
    queries, d_rows, lse_log2, delta, k_head, v_head, offsets, limit, scale_log2 = operands
    DIM: tl.constexpr = queries.shape[1]

    # S = Q Kᵀ and dP = dO Vᵀ.
    keys = load_tile(k_head, start, offsets, DIM, DIM, MASKED)
    values = load_tile(v_head, start, offsets, DIM, DIM, MASKED)
    scores = tl.dot(queries, tl.trans(keys))
    d_weights = tl.dot(d_rows, tl.trans(values))

    # Recompute P.
    weights = tl.exp2(tl.fma(scores, scale_log2, -lse_log2[:, None]))
    if MASKED:
        weights = tl.where(offsets[None, :] < (limit - start)[:, None], weights, 0.0)

    # dQ += dS K.
    d_scores = weights * (d_weights - delta[:, None])
    return tl.dot(d_scores.to(keys.dtype), keys, acc)


@triton.jit(do_not_specialize=LENGTHS)
def qat_dq(
    q,
    k,
    v,
    d_out,
    row_stats,
    dq,
    scale,
    heads,
    q_tokens,
    k_tokens,
    causal,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """The gradient of the queries. Quantisation passes straight through, so this is plain attention's.

    A program owns `QUERIES` queries of one head and walks their keys, `KEYS` at a time. Shared memory holds the
    queries, their output's gradient and the steps of keys and values in flight. The three matmuls bound the speed.
    Tensor cores add 16 keys at a time to the one accumulator, in order, so `KEYS` changes no bit.
    """
    # Load what stays for the whole loop. The blocks run backwards: the last queries of a causal call take longest.
    index = tl.num_programs(0) - 1 - tl.program_id(0)
    batch, head, first = own_block(index, heads, q_tokens, QUERIES)
    tokens = mark_padding(first + tl.arange(0, QUERIES), q_tokens)
    limit = key_limit(first + tl.arange(0, QUERIES), k_tokens, causal)
    queries = load_tile(head_of(q, batch, head, heads, q_tokens, DIM), first, tl.arange(0, QUERIES), DIM, DIM)
    d_rows = load_rows(d_out, batch, head, tokens, DIM)
    stats = stats_of(row_stats, batch, head, first, heads, q_tokens, QUERIES)
    lse_log2 = tl.load(stats + LSE_LOG2)
    delta = tl.load(stats + DELTA)
    k_head = head_of(k, batch, head, heads, k_tokens, DIM)
    v_head = head_of(v, batch, head, heads, k_tokens, DIM)
    operands = queries, d_rows, lse_log2, delta, k_head, v_head, tl.arange(0, KEYS), limit, scale * LOG2_E

    # Run the steps that every query sees in full with no mask, and then the rest with one.
    acc = tl.zeros((QUERIES, DIM), tl.float32)
    seen_by_all = key_limit(first, k_tokens, causal) // KEYS * KEYS
    for start in range(0, seen_by_all, KEYS):
        acc = _dq_step(acc, operands, start, MASKED=False)
    for start in tl.range(seen_by_all, key_limit(first + QUERIES - 1, k_tokens, causal), KEYS, num_stages=1):
        acc = _dq_step(acc, operands, start, MASKED=True)
    store_rows(dq, batch, head, tokens, acc * scale)


@triton.jit
def _dot_rows(key_rows, query_rows, KEY_AXIS: tl.constexpr):
    """Multiplies each key's row with each query's. The keys lie along `KEY_AXIS` of the result."""
    if KEY_AXIS == 0:
        products = tl.dot(key_rows, tl.trans(query_rows))
    else:
        products = tl.dot(query_rows, tl.trans(key_rows))
    return products


@triton.jit
def _add_weighted_rows(acc, weights, query_rows, KEY_AXIS: tl.constexpr):
    weights = weights.to(query_rows.dtype)
    if KEY_AXIS == 1:
        weights = tl.trans(weights)
    return tl.dot(weights, query_rows, acc)


@triton.jit
def _load_stat(ptrs, KEY_AXIS: tl.constexpr):
    return tl.expand_dims(tl.load(ptrs), KEY_AXIS)


@triton.jit
def _dv_weights(weights, stats, KEY_AXIS: tl.constexpr):
    """Returns `fq(weights · gain) / gain`, with the gain folded into each group's scale."""
    if KEY_AXIS == 0:
        groups = tl.reshape(weights, (weights.shape[0] // GROUP, GROUP, weights.shape[1]))
    else:
        groups = tl.reshape(weights, (weights.shape[0], weights.shape[1] // GROUP, GROUP))
    group_max = tl.max(groups, KEY_AXIS + 1)
    scales = weight_scale(group_max * _load_stat(stats + GAIN, KEY_AXIS)) * _load_stat(stats + INVERSE_GAIN, KEY_AXIS)
    return tl.reshape(quantize_weights(groups, tl.expand_dims(scales, KEY_AXIS + 1)), weights.shape)


@triton.jit(do_not_specialize=["heads", "q_tokens", "k_tokens"])
def qat_dkdv(
    q,
    k,
    v,
    d_out,
    row_stats,
    dk,
    dv,
    scale,
    heads,
    q_tokens,
    k_tokens,
    CAUSAL: tl.constexpr,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    KEY_AXIS: tl.constexpr,
):
    """The gradients of the keys and values.

    A program owns `KEYS` keys of one head and walks their queries, `QUERIES` at a time. No sum is shared between
    programs or keys, so the result is repeatable and `KEYS` changes no bit. Shared memory holds the keys, the values
    and the steps of queries and output gradients in flight. The four matmuls and the weights' rounding bound the speed.

    `KEY_AXIS` is the axis of the scores along which keys lie. With 0 the weights reach the next matmul in registers,
    but a group is spread over threads. With 1 they pass through shared memory, and on SM100 one thread holds a group.
    """
    # Load the keys and values. Padding repeats the last key, which leaves its group's maximum as it is, so the loop
    # need not mask keys.
    batch, head, first = own_block(tl.program_id(0), heads, k_tokens, KEYS)
    key = tl.minimum(first + tl.arange(0, KEYS), k_tokens - 1)
    keys = load_tile(head_of(k, batch, head, heads, k_tokens, DIM), first, key - first, DIM, DIM, MASKED=False)
    values = load_tile(head_of(v, batch, head, heads, k_tokens, DIM), first, key - first, DIM, DIM, MASKED=False)
    q_head = head_of(q, batch, head, heads, q_tokens, DIM)
    scale_log2 = scale * LOG2_E

    dk_acc = tl.zeros((KEYS, DIM), tl.float32)
    dv_acc = tl.zeros((KEYS, DIM), tl.float32)
    for start in range(first if CAUSAL else 0, q_tokens, QUERIES):
        # Load the queries and their output's gradient. Padding is zeros, and adds nothing.
        tokens = mark_padding(start + tl.arange(0, QUERIES), q_tokens)
        queries = load_tile(q_head, start, tl.arange(0, QUERIES), DIM, DIM)
        d_rows = load_rows(d_out, batch, head, tokens, DIM)
        stats = stats_of(row_stats, batch, head, tl.cast(start, tl.int32), heads, q_tokens, QUERIES)

        # Recompute P.
        scores = _dot_rows(keys, queries, KEY_AXIS)
        weights = tl.exp2(tl.fma(scores, scale_log2, -_load_stat(stats + LSE_LOG2, KEY_AXIS)))
        if CAUSAL:
            weights = tl.where(tl.expand_dims(key, 1 - KEY_AXIS) <= tl.expand_dims(tokens, KEY_AXIS), weights, 0.0)

        # dV += P̂ᵀ dO, with the quantised weights.
        dv_acc = _add_weighted_rows(dv_acc, _dv_weights(weights, stats, KEY_AXIS), d_rows, KEY_AXIS)

        # dK += dSᵀ Q, with the unquantised ones.
        d_scores = weights * (_dot_rows(values, d_rows, KEY_AXIS) - _load_stat(stats + DELTA, KEY_AXIS))
        dk_acc = _add_weighted_rows(dk_acc, d_scores, queries, KEY_AXIS)

    own_keys = mark_padding(first + tl.arange(0, KEYS), k_tokens)
    store_rows(dk, batch, head, own_keys, dk_acc * scale)
    store_rows(dv, batch, head, own_keys, dv_acc)
