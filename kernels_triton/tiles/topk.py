"""The k best of each row, as flags or as a bit row.

A program of one warp owns a row. It finds the k-th best score by a radix select, one bit at a time, and then takes all
better scores and the first few equal ones. It deals the row into 512 buckets, and registers hold the best four of each:
all of a short row, and of a long one nearly always the best few hundred. The row is read again only for a count that
these candidates cannot settle. Integer comparisons bound the speed.
"""

import triton
import triton.language as tl

PILES = tl.constexpr(512)  # buckets: score i goes to bucket i % PILES
CHUNK = tl.constexpr(256)  # how many entries of the result are written at a time
LOWEST = tl.constexpr(-(1 << 31))


@triton.jit
def _load_ranks(scores, index, columns):
    """Loads scores as integers of the same order. The two zeros are equal. NaN and places outside the row are last."""
    x = tl.load(scores + index, mask=(index >= 0) & (index < columns), other=float("nan")).to(tl.float32)
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    return tl.where(magnitude > 0x7F800000, LOWEST, tl.where(bits < 0, -magnitude, magnitude))


@triton.jit
def _candidates(scores, columns):
    """Returns the best four scores of each bucket, and the best score that is not among them."""
    index = tl.arange(0, PILES)
    first = _load_ranks(scores, index, columns)
    second = _load_ranks(scores, index + PILES, columns)
    third = _load_ranks(scores, index + 2 * PILES, columns)
    fourth = _load_ranks(scores, index + 3 * PILES, columns)
    best_dropped = tl.full((PILES,), LOWEST, tl.int32)
    for start in range(4 * PILES, columns, 2 * PILES):
        for deal in tl.static_range(2):
            # Pass each new score through its bucket's four places, and drop the least of the five.
            x = _load_ranks(scores, index + start + deal * PILES, columns)
            first, x = tl.maximum(first, x), tl.minimum(first, x)
            second, x = tl.maximum(second, x), tl.minimum(second, x)
            third, x = tl.maximum(third, x), tl.minimum(third, x)
            fourth, x = tl.maximum(fourth, x), tl.minimum(fourth, x)
            best_dropped = tl.maximum(best_dropped, x)
    return tl.join(tl.join(first, second), tl.join(third, fourth)), tl.max(best_dropped)


@triton.jit
def _count_at_least(least, k, candidates, best_dropped, scores, columns):
    """Counts the scores that reach `least`. A count above `k` may fall short of the true one."""
    count = tl.sum((candidates >= least).to(tl.int32)) + (best_dropped >= least).to(tl.int32)
    if (best_dropped >= least) & (count <= k):  # the dropped scores may decide, so read the row again
        count = 0
        for start in range(0, columns, 4 * PILES):
            count += tl.sum((_load_ranks(scores, start + tl.arange(0, 4 * PILES), columns) >= least).to(tl.int32))
    return count


@triton.jit(
    do_not_specialize=["columns", "k", "always", "rows", "matrix_stride", "row_stride"],
    do_not_specialize_on_alignment=["scores", "chosen"],
)
def topk(scores, chosen, columns, k, always, rows, matrix_stride, row_stride, PACKED: tl.constexpr):
    """Each row of `chosen` gets `always` true entries, then one entry for each score."""
    row = tl.program_id(0).to(tl.int64)
    scores += row * columns
    chosen += row // rows * matrix_stride + row % rows * row_stride
    candidates, best_dropped = _candidates(scores, columns)

    # Fix the threshold's bits from the highest down, until exactly k scores reach it or the bits run out.
    threshold = tl.full((), LOWEST, tl.int32)
    reached = columns
    bit = 31
    while (bit >= 0) & (reached != k):
        guess = threshold ^ (1 << bit)
        count = _count_at_least(guess, k, candidates, best_dropped, scores, columns)
        threshold = tl.where(count >= k, guess, threshold)
        reached = tl.where(count >= k, count, reached)
        bit -= 1
    ties = k - _count_at_least(threshold + 1, k, candidates, best_dropped, scores, columns)

    for first in range(0, always + columns, CHUNK):
        # Take the prefix, every score above the threshold, and the first `ties` scores that equal it.
        index = first + tl.arange(0, CHUNK) - always
        ranks = _load_ranks(scores, index, columns)
        tied = ((ranks == threshold) & (index >= 0)).to(tl.int32)
        taken = (index < 0) | (ranks > threshold) | ((tied != 0) & (tl.cumsum(tied, 0) <= ties))
        ties -= tl.sum(tied)

        # Store a bit or a flag for each entry.
        if PACKED:
            word = first // 32 + tl.arange(0, CHUNK // 32)
            flags = tl.reshape(taken.to(tl.int32), (CHUNK // 32, 32)) << tl.arange(0, 32)[None, :]
            tl.store(chosen + word, tl.sum(flags, 1), mask=word * 32 < always + columns)
        else:
            tl.store(chosen + always + index, taken, mask=index < columns)
