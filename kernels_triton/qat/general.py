"""QAT attention with any of the roundings of the weights that FastVideo's flags select, on q, k and v as they come.

The rounding is chosen at run time, which spares compilations. It is the exact form, and bounds the speed of both
kernels. A step is one tile of weights that may share a gain. The preprocess and dq are those of `backward.py`.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import load_rows, store_rows
from tileway.kernels_triton.common.softmax import LOG2_E, init_softmax
from tileway.kernels_triton.qat.backward import DELTA, GAIN, INVERSE_GAIN, LSE_LOG2, stats_of
from tileway.kernels_triton.qat.dense import LENGTHS, head_of, key_limit, load_tile, mark_padding, own_block
from tileway.kernels_triton.qat.nvfp4 import GROUP, fake_quantize

UNROUNDED, PLAIN, BY_ROW, BY_TILE = (tl.constexpr(index) for index in range(4))
NVFP4_MAX = tl.constexpr(6.0 * 448.0)


@triton.jit
def _round_weights(weights, rounding):
    """`weights` is queries by keys, with zeros for those that are masked or padding.

    `BY_ROW` and `BY_TILE` scale each row, or the whole tile, so that it is quantised with NVFP4's largest value on top.
    """
    row_max = tl.max(weights, 1)
    amax = tl.maximum(tl.where(rounding == BY_ROW, row_max, tl.max(row_max, 0)), 1e-8)
    gains = tl.where(rounding == PLAIN, 1.0, tl.div_rn(NVFP4_MAX, amax))[:, None]
    groups = tl.reshape(weights * gains, (weights.shape[0] * weights.shape[1] // GROUP, GROUP))
    return tl.where(rounding == UNROUNDED, weights, tl.reshape(fake_quantize(groups), weights.shape) * (1 / gains))


@triton.jit(do_not_specialize=[*LENGTHS, "rounding"])
def qat_general_forward(
    q,
    k,
    v,
    out,
    high_precision,
    lse,
    max_score,
    rounding,
    scale,
    heads,
    q_tokens,
    k_tokens,
    causal,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """A program owns `QUERIES` queries of one head, and runs an online softmax over `KEYS` keys at a time.

    Shared memory holds the queries and one step of keys and values. The results are those of `forward.py`.
    """
    batch, head, first = own_block(tl.program_id(0), heads, q_tokens, QUERIES)
    tokens = mark_padding(first + tl.arange(0, QUERIES), q_tokens)
    limit = key_limit(first + tl.arange(0, QUERIES), k_tokens, causal)
    queries = load_tile(head_of(q, batch, head, heads, q_tokens, DIM), first, tl.arange(0, QUERIES), DIM, DIM)
    k_head = head_of(k, batch, head, heads, k_tokens, DIM)
    v_head = head_of(v, batch, head, heads, k_tokens, DIM)
    offsets = tl.arange(0, KEYS)

    acc, row_max, row_sum = init_softmax(QUERIES, DIM)
    high_precision_acc = tl.zeros_like(acc)
    for start in range(0, key_limit(first + QUERIES - 1, k_tokens, causal), KEYS):
        # S = Q Kᵀ, in base 2.
        scores = tl.dot(queries, tl.trans(load_tile(k_head, start, offsets, DIM, DIM))) * (scale * LOG2_E)
        scores = tl.where(offsets[None, :] < (limit - start)[:, None], scores, float("-inf"))

        # Update the online softmax.
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        rescale = tl.exp2(row_max - new_max)
        weights = tl.exp2(scores - new_max[:, None])
        row_sum = row_sum * rescale + tl.sum(weights, 1)
        row_max = new_max

        # O += round(P) V and O' += P V. Rows of padding must not affect a gain that the tile shares.
        values = load_tile(v_head, start, offsets, DIM, DIM)
        rounded = _round_weights(tl.where(tokens[:, None] >= 0, weights, 0.0), rounding)
        acc = tl.dot(rounded.to(values.dtype), values, acc * rescale[:, None])
        high_precision_acc = tl.dot(weights.to(values.dtype), values, high_precision_acc * rescale[:, None])

    # Store the row statistics and the normalised outputs.
    lse_index = (batch.to(tl.int64) * q_tokens + tokens) * heads + head
    tl.store(lse + lse_index, (row_max + tl.log2(row_sum)) * (1 / LOG2_E), mask=tokens >= 0)
    tl.store(max_score + lse_index, row_max * (1 / LOG2_E), mask=tokens >= 0)
    inverse_sum = (1 / row_sum)[:, None]
    store_rows(out, batch, head, tokens, acc * inverse_sum)
    store_rows(high_precision, batch, head, tokens, high_precision_acc * inverse_sum)


@triton.jit(do_not_specialize=[*LENGTHS, "rounding"])
def qat_general_dkdv(
    q,
    k,
    v,
    d_out,
    row_stats,
    dk,
    dv,
    rounding,
    scale,
    heads,
    q_tokens,
    k_tokens,
    causal,
    DIM: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
):
    """A program owns `KEYS` keys of one head and walks their queries, `QUERIES` at a time.

    Shared memory holds the keys, the values and one step of queries and output gradients.
    """
    batch, head, first = own_block(tl.program_id(0), heads, k_tokens, KEYS)
    offsets = tl.arange(0, KEYS)
    keys = load_tile(head_of(k, batch, head, heads, k_tokens, DIM), first, offsets, DIM, DIM)
    values = load_tile(head_of(v, batch, head, heads, k_tokens, DIM), first, offsets, DIM, DIM)
    q_head = head_of(q, batch, head, heads, q_tokens, DIM)

    dk_acc = tl.zeros((KEYS, DIM), tl.float32)
    dv_acc = tl.zeros((KEYS, DIM), tl.float32)
    for start in range(tl.where(causal != 0, first, 0), q_tokens, QUERIES):
        # Load the queries and their output's gradient.
        tokens = mark_padding(start + tl.arange(0, QUERIES), q_tokens)
        limit = tl.where(tokens >= 0, key_limit(tokens, k_tokens, causal), 0)
        queries = load_tile(q_head, start, tl.arange(0, QUERIES), DIM, DIM)
        d_rows = load_rows(d_out, batch, head, tokens, DIM)
        stats = stats_of(row_stats, batch, head, tl.cast(start, tl.int32), heads, q_tokens, QUERIES)[:, None]

        # Recompute P.
        weights = tl.exp2(tl.dot(queries, tl.trans(keys)) * (scale * LOG2_E) - tl.load(stats + LSE_LOG2))
        weights = tl.where(first + offsets[None, :] < limit[:, None], weights, 0.0)

        # dV += P̂ᵀ dO, with the rounded weights.
        rounded = _round_weights(weights * tl.load(stats + GAIN), rounding) * tl.load(stats + INVERSE_GAIN)
        dv_acc = tl.dot(tl.trans(rounded.to(d_rows.dtype)), d_rows, dv_acc)

        # dK += dSᵀ Q, with the unrounded ones.
        d_scores = weights * (tl.dot(d_rows, tl.trans(values)) - tl.load(stats + DELTA))
        dk_acc = tl.dot(tl.trans(d_scores.to(queries.dtype)), queries, dk_acc)

    own_keys = mark_padding(first + offsets, k_tokens)
    store_rows(dk, batch, head, own_keys, dk_acc * scale)
    store_rows(dv, batch, head, own_keys, dv_acc)
