"""Attention with any of `qat_general_rounding.py`'s roundings of the weights, on q, k and v as they come.

A program owns `QUERIES` queries of one head, which is the height of a tile that shares a scale, and runs an online
softmax over `KEYS` keys at a time. Shared memory holds the queries and one step of keys and values. The exact rounding
of the weights bounds the speed.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import LOG2_E, store_rows
from tileway.kernels_triton.common.softmax_parts import empty_softmax
from tileway.kernels_triton.qat.dense import LENGTHS, existing, head_of, key_limit, load_tile, own_block
from tileway.kernels_triton.qat.qat_general_rounding import rounded


@triton.jit(do_not_specialize=[*LENGTHS, "rounding"])
def qat_general_forward(
    q, k, v, out, smooth_out, lse, row_max, rounding, scale, heads, q_tokens, k_tokens, causal,
    DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    batch, head, first = own_block(tl.program_id(0), heads, q_tokens, QUERIES)
    own = existing(first + tl.arange(0, QUERIES), q_tokens)
    limit = key_limit(first + tl.arange(0, QUERIES), k_tokens, causal)
    queries = load_tile(head_of(q, batch, head, heads, q_tokens, DIM), first, tl.arange(0, QUERIES), DIM, DIM)
    keys, all_values = head_of(k, batch, head, heads, k_tokens, DIM), head_of(v, batch, head, heads, k_tokens, DIM)
    slots = tl.arange(0, KEYS)

    total, top, mass = empty_softmax(QUERIES, DIM)
    smooth = tl.zeros_like(total)
    for start in range(0, key_limit(first + QUERIES - 1, k_tokens, causal), KEYS):
        scores = tl.dot(queries, tl.trans(load_tile(keys, start, slots, DIM, DIM))) * (scale * LOG2_E)
        scores = tl.where(slots[None, :] < (limit - start)[:, None], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        decay = tl.exp2(top - new_top)
        weights = tl.exp2(scores - new_top[:, None])
        mass = mass * decay + tl.sum(weights, 1)
        values = load_tile(all_values, start, slots, DIM, DIM)
        coarse = rounded(tl.where(own[:, None] >= 0, weights, 0.0), rounding)
        total = tl.dot(coarse.to(values.dtype), values, total * decay[:, None])
        smooth = tl.dot(weights.to(values.dtype), values, smooth * decay[:, None])
        top = new_top

    at = (batch.to(tl.int64) * q_tokens + own) * heads + head
    tl.store(lse + at, (top + tl.log2(mass)) * (1 / LOG2_E), mask=own >= 0)
    tl.store(row_max + at, top * (1 / LOG2_E), mask=own >= 0)
    share = (1 / mass)[:, None]
    store_rows(out, batch, head, own, total * share)
    store_rows(smooth_out, batch, head, own, smooth * share)
