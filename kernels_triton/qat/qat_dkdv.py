"""The gradients of QAT attention's keys and values.

A program owns `KEYS` keys of one head and walks their queries, `QUERIES` at a time. No sum is shared between programs
or keys, so the result is repeatable and `KEYS` changes no bit. Shared memory holds the keys, the values and the steps
of queries and output gradients in flight. The four matmuls and the weights' rounding bound the speed.

`KEY_AXIS` is the axis of the scores along which keys lie. With 0 the weights reach the next matmul in registers, but a
group is spread over threads. With 1 they pass through shared memory, and on SM100 one thread holds a whole group.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import LOG2_E, load_rows, store_rows
from tileway.kernels_triton.qat.dense import existing, head_of, load_tile, own_block
from tileway.kernels_triton.qat.nvfp4 import GROUP, rounded_weights, weight_scale
from tileway.kernels_triton.qat.qat_notes import DELTA, GAIN, INVERSE, LEVEL, notes_of


@triton.jit
def _products(of_keys, of_queries, KEY_AXIS: tl.constexpr):
    if KEY_AXIS == 0:
        products = tl.dot(of_keys, tl.trans(of_queries))
    else:
        products = tl.dot(of_queries, tl.trans(of_keys))
    return products


@triton.jit
def _add_weighted(total, weights, rows, KEY_AXIS: tl.constexpr):
    weights = weights.to(rows.dtype)
    if KEY_AXIS == 1:
        weights = tl.trans(weights)
    return tl.dot(weights, rows, total)


@triton.jit
def _note(at, KEY_AXIS: tl.constexpr):
    return tl.expand_dims(tl.load(at), KEY_AXIS)


@triton.jit
def _quantized(weights, noted, KEY_AXIS: tl.constexpr):
    """`fq(weights · gain) / gain`, with the gain folded into each group's scale."""
    if KEY_AXIS == 0:
        groups = tl.reshape(weights, (weights.shape[0] // GROUP, GROUP, weights.shape[1]))
    else:
        groups = tl.reshape(weights, (weights.shape[0], weights.shape[1] // GROUP, GROUP))
    peaks = tl.max(groups, KEY_AXIS + 1)
    scales = weight_scale(peaks * _note(noted + GAIN, KEY_AXIS)) * _note(noted + INVERSE, KEY_AXIS)
    return tl.reshape(rounded_weights(groups, tl.expand_dims(scales, KEY_AXIS + 1)), weights.shape)


@triton.jit(do_not_specialize=["heads", "q_tokens", "k_tokens"])
def qat_dkdv(
    q, k, v, d_out, notes, dk, dv, scale, heads, q_tokens, k_tokens, CAUSAL: tl.constexpr,
    DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, KEY_AXIS: tl.constexpr,
):  # fmt: skip
    batch, head, first = own_block(tl.program_id(0), heads, k_tokens, KEYS)
    # Padding repeats the last key, which leaves its group's maximum as it is, so the loop need not mask keys.
    held = tl.minimum(first + tl.arange(0, KEYS), k_tokens - 1)
    keys = load_tile(head_of(k, batch, head, heads, k_tokens, DIM), first, held - first, DIM, DIM, False)
    values = load_tile(head_of(v, batch, head, heads, k_tokens, DIM), first, held - first, DIM, DIM, False)
    all_queries = head_of(q, batch, head, heads, q_tokens, DIM)
    rate = scale * LOG2_E

    d_keys = tl.zeros((KEYS, DIM), tl.float32)
    d_values = tl.zeros((KEYS, DIM), tl.float32)
    for start in range(first if CAUSAL else 0, q_tokens, QUERIES):
        tokens = existing(start + tl.arange(0, QUERIES), q_tokens)
        queries = load_tile(all_queries, start, tl.arange(0, QUERIES), DIM, DIM)  # padding is zeros, and adds nothing
        d_rows = load_rows(d_out, batch, head, tokens, DIM)
        noted = notes_of(notes, batch, head, tl.cast(start, tl.int32), heads, q_tokens, QUERIES)
        weights = tl.exp2(tl.fma(_products(keys, queries, KEY_AXIS), rate, -_note(noted + LEVEL, KEY_AXIS)))
        if CAUSAL:
            weights = tl.where(tl.expand_dims(held, 1 - KEY_AXIS) <= tl.expand_dims(tokens, KEY_AXIS), weights, 0.0)
        d_values = _add_weighted(d_values, _quantized(weights, noted, KEY_AXIS), d_rows, KEY_AXIS)
        d_scores = weights * (_products(values, d_rows, KEY_AXIS) - _note(noted + DELTA, KEY_AXIS))
        d_keys = _add_weighted(d_keys, d_scores, queries, KEY_AXIS)

    own = existing(first + tl.arange(0, KEYS), k_tokens)
    store_rows(dk, batch, head, own, d_keys * scale)
    store_rows(dv, batch, head, own, d_values)
