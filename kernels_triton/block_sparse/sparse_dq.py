"""The gradient of block-sparse attention's queries.

As in the forward, a program owns 64 queries at a time and walks the list of their keys, so no sum is shared between
programs. Shared memory holds the queries, their output's gradient and the steps of keys and values in flight. L2
bandwidth bounds the speed here too. It also leaves `notes [batch, heads, seq, 2]` for `sparse_dkdv.py`: each query's
lse in base 2, and `d_out · out`.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.block_sparse.token_list import COUNTS, draw, mask_start, walk
from tileway.kernels_triton.common.launch import Schedule
from tileway.kernels_triton.common.rows import LOG2_E, load_row, load_rows, store_rows
from tileway.kernels_triton.common.tiles import PART, averaged, part_tokens, unravel, volume_of

SCHEDULE = Schedule(step=64, warps=4, stages=3)


@triton.jit
def _step(total, operands, tokens, PADDED: tl.constexpr):
    queries, d_rows, level, delta, k, v, batch, head, rate = operands
    keys = load_rows(k, batch, head, tokens, queries.shape[1], PADDED)
    values = load_rows(v, batch, head, tokens, queries.shape[1], PADDED)
    scores = tl.dot(queries, tl.trans(keys))
    d_weights = tl.dot(d_rows, tl.trans(values))
    weights = tl.exp2(scores * rate - level[:, None])
    if PADDED:
        weights = tl.where(tokens[None, :] >= 0, weights, 0.0)
    return tl.dot((weights * (d_weights - delta[:, None])).to(keys.dtype), keys, total)


@triton.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=["k_sizes"])
def sparse_dq(
    q, k, v, d_out, notes, out, lse, dq, d_mean, scale,
    queue, scratch, bits, q_members, q_sizes, k_members, k_sizes,
    items, heads, q_tokens, q_tiles, k_tiles, split, mask_batches, mask_heads,
    DIM: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    rate = scale * LOG2_E
    item = draw(queue)
    while item < items:
        batch, head, part = unravel(item, heads, q_tiles << split)
        tile = part >> split
        own, _, present = part_tokens(q_members, q_sizes, part, split)
        queries = load_rows(q, batch, head, own, DIM)
        d_rows = load_rows(d_out, batch, head, own, DIM)
        level = tl.load(lse + (batch.to(tl.int64) * q_tokens + own) * heads + head, mask=own >= 0, other=0.0) * LOG2_E
        delta = tl.sum(d_rows.to(tl.float32) * load_rows(out, batch, head, own, DIM).to(tl.float32), 1)
        noted = notes + ((batch * heads + head).to(tl.int64) * q_tokens + own) * 2
        tl.store(noted, level, mask=own >= 0)
        tl.store(noted + 1, delta, mask=own >= 0)
        start = mask_start(batch, head, mask_batches, mask_heads, q_tiles, k_tiles)

        zeros = tl.zeros((PART, DIM), tl.float32)
        total, _is_faulty = walk(
            _step, zeros, (queries, d_rows, level, delta, k, v, batch, head, rate), present > 0,
            scratch, bits, start, tile, k_members, k_sizes, k_tiles, k_tiles, split, STEP, OF_QUERIES=False,
        )  # fmt: skip

        total *= scale
        if d_mean is not None:
            total += averaged(load_row(d_mean, batch, head, tile, DIM), q_sizes, tile, volume_of(split))
        store_rows(dq, batch, head, own, total)
        item = draw(queue)
