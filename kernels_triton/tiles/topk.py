"""The k best of each row, as flags or as a bit row.

A program of one warp owns a row. It finds the k-th best score bit by bit, counting the scores above each guess, and
then takes all better ones and the first few equal ones. Registers hold the best four of every 512th score: all of a
short row, and of a long one nearly always the best few hundred. The row is read again only for a count that these
cannot settle. Integer comparisons bound the speed.
"""

import triton
import triton.language as tl

PILES = tl.constexpr(512)
CHUNK = tl.constexpr(256)
LOWEST = tl.constexpr(-(1 << 31))


@triton.jit
def _ranks(scores, at, columns):
    """Integers ordered as the scores are, with the two zeros equal. NaN and what lies outside the row come last."""
    x = tl.load(scores + at, mask=(at >= 0) & (at < columns), other=float("nan")).to(tl.float32)
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(magnitude > 0x7F800000, LOWEST, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def _hold(scores, columns):
    """Deal the row into piles. Returns the best four of each, and the best score that is not among them."""
    at = tl.arange(0, PILES)
    first, second = _ranks(scores, at, columns), _ranks(scores, at + PILES, columns)
    third, fourth = _ranks(scores, at + 2 * PILES, columns), _ranks(scores, at + 3 * PILES, columns)
    lost = tl.full((PILES,), LOWEST, tl.int32)
    for start in range(4 * PILES, columns, 2 * PILES):
        for deal in tl.static_range(2):
            x = _ranks(scores, at + start + deal * PILES, columns)
            first, x = tl.maximum(first, x), tl.minimum(first, x)
            second, x = tl.maximum(second, x), tl.minimum(second, x)
            third, x = tl.maximum(third, x), tl.minimum(third, x)
            fourth, x = tl.maximum(fourth, x), tl.minimum(fourth, x)
            lost = tl.maximum(lost, x)
    return tl.join(tl.join(first, second), tl.join(third, fourth)), tl.max(lost)


@triton.jit
def _count_from(least, k, held, lost, scores, columns):
    """How many scores reach `least`. A count above `k` may fall short of the true one."""
    count = tl.sum((held >= least).to(tl.int32)) + (lost >= least).to(tl.int32)
    if (lost >= least) & (count <= k):
        count = 0
        for start in range(0, columns, 4 * PILES):
            count += tl.sum((_ranks(scores, start + tl.arange(0, 4 * PILES), columns) >= least).to(tl.int32))
    return count


@triton.jit(
    do_not_specialize=["columns", "k", "always", "rows", "matrix_stride", "row_stride"],
    do_not_specialize_on_alignment=["scores", "chosen"],
)
def topk(scores, chosen, columns, k, always, rows, matrix_stride, row_stride, PACKED: tl.constexpr):
    """Each row of `chosen` gets `always` true entries, then one entry for each score."""
    index = tl.program_id(0).to(tl.int64)
    scores += index * columns
    chosen += index // rows * matrix_stride + index % rows * row_stride
    held, lost = _hold(scores, columns)

    cut = tl.full((), LOWEST, tl.int32)
    reached = columns
    bit = 31
    while (bit >= 0) & (reached != k):
        guess = cut ^ (1 << bit)
        count = _count_from(guess, k, held, lost, scores, columns)
        cut = tl.where(count >= k, guess, cut)
        reached = tl.where(count >= k, count, reached)
        bit -= 1
    ties = k - _count_from(cut + 1, k, held, lost, scores, columns)

    for first in range(0, always + columns, CHUNK):
        at = first + tl.arange(0, CHUNK) - always
        ranks = _ranks(scores, at, columns)
        tied = ((ranks == cut) & (at >= 0)).to(tl.int32)
        taken = (at < 0) | (ranks > cut) | ((tied != 0) & (tl.cumsum(tied, 0) <= ties))
        ties -= tl.sum(tied)
        if PACKED:
            word = first // 32 + tl.arange(0, CHUNK // 32)
            flags = tl.reshape(taken.to(tl.int32), (CHUNK // 32, 32)) << tl.arange(0, 32)[None, :]
            tl.store(chosen + word, tl.sum(flags, 1), mask=word * 32 < always + columns)
        else:
            tl.store(chosen + always + at, taken, mask=at < columns)
