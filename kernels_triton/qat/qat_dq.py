"""The gradient of QAT attention's queries. Quantisation passes straight through, so this is plain attention's.

A program owns `QUERIES` queries of one head and walks their keys, `KEYS` at a time, masking only the last. Shared
memory holds the queries, their output's gradient and the steps of keys and values in flight. The three matmuls bound
the speed. Tensor cores add 16 keys at a time to the one sum, in order, so `KEYS` changes no bit.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import LOG2_E, load_rows, store_rows
from tileway.kernels_triton.qat.dense import LENGTHS, existing, head_of, key_limit, load_tile, own_block
from tileway.kernels_triton.qat.qat_notes import DELTA, LEVEL, notes_of


@triton.jit
def _step(total, queries, d_rows, level, delta, k, v, start, slots, limit, rate, MASKED: tl.constexpr):
    DIM: tl.constexpr = queries.shape[1]
    keys = load_tile(k, start, slots, DIM, DIM, MASKED)
    values = load_tile(v, start, slots, DIM, DIM, MASKED)
    scores = tl.dot(queries, tl.trans(keys))
    d_weights = tl.dot(d_rows, tl.trans(values))
    weights = tl.exp2(tl.fma(scores, rate, -level[:, None]))
    if MASKED:
        weights = tl.where(slots[None, :] < (limit - start)[:, None], weights, 0.0)
    return tl.dot((weights * (d_weights - delta[:, None])).to(keys.dtype), keys, total)


@triton.jit(do_not_specialize=LENGTHS)
def qat_dq(
    q, k, v, d_out, notes, dq, scale, heads, q_tokens, k_tokens, causal,
    DIM: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    index = tl.num_programs(0) - 1 - tl.program_id(0)  # backwards: the last queries of a causal call take longest
    batch, head, first = own_block(index, heads, q_tokens, QUERIES)
    own = existing(first + tl.arange(0, QUERIES), q_tokens)
    limit = key_limit(first + tl.arange(0, QUERIES), k_tokens, causal)
    queries = load_tile(head_of(q, batch, head, heads, q_tokens, DIM), first, tl.arange(0, QUERIES), DIM, DIM)
    d_rows = load_rows(d_out, batch, head, own, DIM)
    noted = notes_of(notes, batch, head, first, heads, q_tokens, QUERIES)
    level, delta = tl.load(noted + LEVEL), tl.load(noted + DELTA)
    keys, values = head_of(k, batch, head, heads, k_tokens, DIM), head_of(v, batch, head, heads, k_tokens, DIM)
    slots = tl.arange(0, KEYS)
    rate = scale * LOG2_E

    total = tl.zeros((QUERIES, DIM), tl.float32)
    seen_by_all = key_limit(first, k_tokens, causal) // KEYS * KEYS
    for start in range(0, seen_by_all, KEYS):
        total = _step(total, queries, d_rows, level, delta, keys, values, start, slots, limit, rate, False)
    for start in tl.range(seen_by_all, key_limit(first + QUERIES - 1, k_tokens, causal), KEYS, num_stages=1):
        total = _step(total, queries, d_rows, level, delta, keys, values, start, slots, limit, rate, True)
    store_rows(dq, batch, head, own, total * scale)
