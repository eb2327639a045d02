"""The gradients of keys and values, with any of `qat_general_rounding.py`'s roundings of the weights in dv.

A program owns `KEYS` keys of one head and walks their queries, `QUERIES` at a time: a step is a tile that shares a
scale. Shared memory holds the keys, the values and one step of queries and output gradients. The exact rounding of the
weights bounds the speed.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import LOG2_E, load_rows, store_rows
from tileway.kernels_triton.qat.dense import LENGTHS, existing, head_of, key_limit, load_tile, own_block
from tileway.kernels_triton.qat.qat_general_rounding import rounded
from tileway.kernels_triton.qat.qat_notes import DELTA, GAIN, INVERSE, LEVEL, notes_of


@triton.jit(do_not_specialize=[*LENGTHS, "rounding"])
def qat_general_dkdv(
    q, k, v, d_out, notes, dk, dv, rounding, scale, heads, q_tokens, k_tokens, causal,
    DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    batch, head, first = own_block(tl.program_id(0), heads, k_tokens, KEYS)
    slots = tl.arange(0, KEYS)
    keys = load_tile(head_of(k, batch, head, heads, k_tokens, DIM), first, slots, DIM, DIM)
    values = load_tile(head_of(v, batch, head, heads, k_tokens, DIM), first, slots, DIM, DIM)
    all_queries = head_of(q, batch, head, heads, q_tokens, DIM)

    d_keys = tl.zeros((KEYS, DIM), tl.float32)
    d_values = tl.zeros((KEYS, DIM), tl.float32)
    for start in range(tl.where(causal != 0, first, 0), q_tokens, QUERIES):
        tokens = existing(start + tl.arange(0, QUERIES), q_tokens)
        limit = tl.where(tokens >= 0, key_limit(tokens, k_tokens, causal), 0)
        queries = load_tile(all_queries, start, tl.arange(0, QUERIES), DIM, DIM)
        d_rows = load_rows(d_out, batch, head, tokens, DIM)
        noted = notes_of(notes, batch, head, tl.cast(start, tl.int32), heads, q_tokens, QUERIES)[:, None]
        weights = tl.exp2(tl.dot(queries, tl.trans(keys)) * (scale * LOG2_E) - tl.load(noted + LEVEL))
        weights = tl.where(first + slots[None, :] < limit[:, None], weights, 0.0)
        coarse = rounded(weights * tl.load(noted + GAIN), rounding) * tl.load(noted + INVERSE)
        d_values = tl.dot(tl.trans(coarse.to(d_rows.dtype)), d_rows, d_values)
        d_scores = weights * (tl.dot(d_rows, tl.trans(values)) - tl.load(noted + DELTA))
        d_keys = tl.dot(tl.trans(d_scores.to(queries.dtype)), queries, d_keys)

    own = existing(first + slots, k_tokens)
    store_rows(dk, batch, head, own, d_keys * scale)
    store_rows(dv, batch, head, own, d_values)
