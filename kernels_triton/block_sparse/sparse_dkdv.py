"""The gradients of block-sparse attention's keys and values.

A program owns 64 keys of one tile and head at a time, and walks the list of the queries that chose them, read from the
mask's column. No sum is shared between programs, so the result is repeatable. Shared memory holds the keys, the values
and the steps of queries and output gradients in flight. The two sums fill half the registers, which bounds the step.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.block_sparse.token_list import COUNTS, draw, mask_start, walk
from tileway.kernels_triton.common.launch import Schedule
from tileway.kernels_triton.common.rows import LOG2_E, load_row, load_rows, store_rows
from tileway.kernels_triton.common.tiles import PART, averaged, part_tokens, unravel, volume_of

SCHEDULE = Schedule(step=32, warps=4, stages=7)  # a step of 64 spills, and is 10% slower on an H100


@triton.jit
def _step(sums, operands, tokens, PADDED: tl.constexpr):
    d_keys, d_values = sums
    keys, values, q, d_out, notes, batch, head, rate = operands
    queries = load_rows(q, batch, head, tokens, keys.shape[1], PADDED)
    d_rows = load_rows(d_out, batch, head, tokens, keys.shape[1], PADDED)
    at = notes + tokens[:, None] * 2 + tl.arange(0, 2)[None, :]
    if PADDED:  # its rows are zeros, so padding adds nothing as long as its weights are finite
        level, delta = tl.split(tl.load(at, mask=tokens[:, None] >= 0, other=0.0))
    else:
        level, delta = tl.split(tl.load(at))
    weights = tl.exp2(tl.dot(keys, tl.trans(queries)) * rate - level[None, :])
    d_scores = weights * (tl.dot(values, tl.trans(d_rows)) - delta[None, :])
    d_values = tl.dot(weights.to(keys.dtype), d_rows, d_values)
    return tl.dot(d_scores.to(keys.dtype), queries, d_keys), d_values


@triton.jit(do_not_specialize=COUNTS, do_not_specialize_on_alignment=["k_sizes"])
def sparse_dkdv(
    q, k, v, d_out, notes, dk, dv, dk_mean, dv_mean, scale,
    queue, scratch, bits, q_members, q_sizes, k_members, k_sizes,
    items, heads, q_tokens, q_tiles, k_tiles, split, mask_batches, mask_heads,
    DIM: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    rate = scale * LOG2_E
    item = draw(queue)
    while item < items:
        # Backwards: the small tiles at the video's end have the most extreme means, so most queries choose them.
        batch, head, part = unravel(items - 1 - item, heads, k_tiles << split)
        tile = part >> split
        own, existing, present = part_tokens(k_members, k_sizes, part, split)
        keys = load_rows(k, batch, head, existing, DIM)
        values = load_rows(v, batch, head, existing, DIM)
        noted = notes + (batch * heads + head).to(tl.int64) * q_tokens * 2
        start = mask_start(batch, head, mask_batches, mask_heads, q_tiles, k_tiles)

        zeros = tl.zeros((PART, DIM), tl.float32)
        sums, _is_faulty = walk(
            _step, (zeros, zeros), (keys, values, q, d_out, noted, batch, head, rate), present > 0,
            scratch, bits, start, tile, q_members, q_sizes, q_tiles, k_tiles, split, STEP, OF_QUERIES=True,
        )  # fmt: skip
        d_keys, d_values = sums

        _finish(dk, d_keys * scale, dk_mean, batch, head, tile, own, present, k_sizes, split)
        _finish(dv, d_values, dv_mean, batch, head, tile, own, present, k_sizes, split)
        item = draw(queue)


@triton.jit
def _finish(gradient, total, d_mean, batch, head, tile, own, present, sizes, split):
    if d_mean is not None:
        total += averaged(load_row(d_mean, batch, head, tile, total.shape[1]), sizes, tile, volume_of(split))
    # The loop does not mask keys that do not exist: each spoils only its own row.
    store_rows(gradient, batch, head, own, tl.where(tl.arange(0, PART)[:, None] < present, total, 0.0))
