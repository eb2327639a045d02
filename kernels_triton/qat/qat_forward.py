"""Attention with fake-quantised weights, on q, k and v that are already quantised.

A program owns `QUERIES` queries of one head and at most 128 columns of their output, and runs an online softmax over
`KEYS` keys at a time. Shared memory holds the queries and the steps of keys and values in flight. Arithmetic on the
weights bounds the speed, not the matmuls.

`LONG` masks only the last step. It changes no bit: the source fixes the order of each sum, whatever layout Triton
picks, and the launch forbids fused multiply-adds other than those written here.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import LOG2_E, store_rows
from tileway.kernels_triton.common.softmax_parts import empty_softmax
from tileway.kernels_triton.qat.dense import LENGTHS, existing, head_of, key_limit, load_tile, own_block
from tileway.kernels_triton.qat.nvfp4 import GROUP, rounded_weights, weight_scale

WIDTH = tl.constexpr(128)  # two sums of 256 columns fit neither registers nor tensor memory


@triton.jit
def _key_order(KEYS: tl.constexpr, LANES: tl.constexpr):
    """`LANES` threads hold a row of scores, two columns each in turn. In this order each holds whole groups."""
    column = tl.arange(0, KEYS)
    run, pair, lane = column // (GROUP * LANES), column // (2 * LANES) % (GROUP // 2), column // 2 % LANES
    return (run * LANES + lane) * GROUP + pair * 2 + column % 2


@triton.jit
def _by_groups(x, LANES: tl.constexpr):
    """A group spans axes 2 and 4."""
    return tl.reshape(x, (x.shape[0], x.shape[1] // (GROUP * LANES), GROUP // 2, LANES, 2))


@triton.jit
def _row_sums(x, LANES: tl.constexpr):
    """A tree of sums of two, which have only one order. Each thread's own columns come first."""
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
def _step(
    total, smooth, top, mass, queries, k, v, start, limit, rate,
    KEYS: tl.constexpr, LANES: tl.constexpr, TRAINS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    DIM: tl.constexpr = queries.shape[1]
    order = _key_order(KEYS, LANES)
    scores = tl.dot(queries, tl.trans(load_tile(k, start, order, DIM, DIM, MASKED)))
    if MASKED:
        scores = tl.where(order[None, :] < (limit - start)[:, None], scores, float("-inf"))
    peaks = tl.max(tl.max(_by_groups(scores, LANES), 4), 2)
    new_top = tl.maximum(top, tl.max(tl.max(peaks, 1), 1) * rate)
    decay = tl.exp2(top - new_top)
    weights = tl.exp2(tl.fma(scores, rate, -new_top[:, None]))
    scales = weight_scale(tl.exp2(tl.fma(peaks, rate, -new_top[:, None, None])))
    rounded = tl.reshape(rounded_weights(_by_groups(weights, LANES), scales[:, :, None, :, None]), weights.shape)
    mass = tl.fma(mass, decay, _row_sums(weights, LANES))
    values = load_tile(v, start, order, DIM, total.shape[1], MASKED)
    rounded, weights = rounded.to(values.dtype), weights.to(values.dtype)
    total *= decay[:, None]
    if TRAINS:
        smooth = tl.dot(weights, values, smooth * decay[:, None])
    total = tl.dot(rounded, values, total)
    return total, smooth, new_top, mass


@triton.jit
def _from_column(x, column):
    return x[0] + column, x[1], x[2], x[3]


@triton.jit(do_not_specialize=LENGTHS)
def qat_forward(
    q, k, v, out, smooth_out, lse, row_max, scale, heads, q_tokens, k_tokens, causal,
    DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr, LANES: tl.constexpr, LONG: tl.constexpr,
):  # fmt: skip
    TRAINS: tl.constexpr = smooth_out is not None
    STRIPS: tl.constexpr = (DIM + WIDTH - 1) // WIDTH
    index = tl.num_programs(0) - 1 - tl.program_id(0)  # backwards: the last queries of a causal call take longest
    batch, head, first = own_block(index // STRIPS, heads, q_tokens, QUERIES)
    column = index % STRIPS * WIDTH
    own = existing(first + tl.arange(0, QUERIES), q_tokens)
    limit = key_limit(first + tl.arange(0, QUERIES), k_tokens, causal)
    # Scaling after the maximum saves a multiplication a score, but needs a positive factor: q comes with the sign.
    rate = tl.maximum(tl.abs(scale) * LOG2_E, 1e-30)
    queries = load_tile(head_of(q, batch, head, heads, q_tokens, DIM), first, tl.arange(0, QUERIES), DIM, DIM)
    keys = head_of(k, batch, head, heads, k_tokens, DIM)
    values = head_of(v + column, batch, head, heads, k_tokens, DIM)

    total, top, mass = empty_softmax(QUERIES, DIM // STRIPS)
    smooth = tl.zeros_like(total)
    end = key_limit(first + QUERIES - 1, k_tokens, causal)
    if LONG:
        end = k_tokens // KEYS * KEYS
    for start in range(0, end, KEYS):
        total, smooth, top, mass = _step(
            total, smooth, top, mass, queries, keys, values, start, limit, rate, KEYS, LANES, TRAINS, not LONG
        )
    if LONG:
        for start in tl.range(end, k_tokens, KEYS, num_stages=1):  # at most once
            total, smooth, top, mass = _step(
                total, smooth, top, mass, queries, keys, values, start, limit, rate, KEYS, LANES, TRAINS, True
            )

    at = (batch.to(tl.int64) * q_tokens + own) * heads + head
    tl.store(lse + at, (top + tl.log2(mass)) * (1 / LOG2_E), mask=(own >= 0) & (column == 0))
    tl.store(row_max + at, top * (1 / LOG2_E), mask=(own >= 0) & (column == 0))
    share = (1 / mass)[:, None]
    store_rows(_from_column(out, column), batch, head, own, total * share)
    if TRAINS:
        store_rows(_from_column(smooth_out, column), batch, head, own, smooth * share)
