"""Turns `I + A` into its inverse X, and B into `B X`, in place.

A program owns one matrix, in registers, or in global memory if it is wider than `WIDEST`. Shared memory only passes
panels between warps. The chain of pivots, each of which waits for the last, bounds the speed.

The method is the symmetric sweep, `PIVOTS` columns at a time. Let `P = L Lᵀ` be the pivot block, and C its columns with
`−I` in the place of P. A sweep clears those rows and columns and subtracts `W Wᵀ`, where `W = C L⁻ᵀ`. After the last,
the matrix is `−X`. Going through L, and not `P⁻¹`, keeps a badly conditioned block from spoiling the rest. No pivot is
below 1 while β ≥ 0. A matrix that is not positive definite becomes NaN.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.vdn.vdn_terms import rounded, store_times_carry

PIVOTS = tl.constexpr(16)
WIDEST = tl.constexpr(128)


@triton.jit
def _pick(x, is_chosen, AXIS: tl.constexpr):
    """The one chosen slice. As integers, the terms that the compiler knows to be 0 drop out of the sum."""
    return tl.sum(tl.where(is_chosen, x.to(tl.int32, bitcast=True), 0), AXIS).to(tl.float32, bitcast=True)


@triton.jit
def _inverse_factor(block):
    """`L⁻¹`, by elimination. Each column that it clears is reused for that column of the result."""
    row, column = tl.arange(0, PIVOTS)[:, None], tl.arange(0, PIVOTS)[None, :]
    for j in tl.static_range(PIVOTS - 1):
        across = _pick(block, row == j, 0)[None, :]
        down = _pick(block, column == j, 1)[:, None]
        factor = tl.where(row > j, tl.fdiv(-down, _pick(down, row == j, 0)[:, None]), 0.0)
        block = tl.where((column == j) & (row > j), factor, block + factor * across)
    pivots = _pick(block, row == column, 1)[:, None]
    return tl.where(row > column, block, tl.where(row == column, 1.0, 0.0)) * tl.rsqrt(pivots)


@triton.jit
def _reduced(panel, row, first, factor):
    """Those rows of W, as two tf32 terms: A has no bound that would fit it into fp16."""
    place = row[:, None] - first
    is_pivot = (place >= 0) & (place < PIVOTS)
    panel = tl.where(is_pivot, tl.where(place == tl.arange(0, PIVOTS)[None, :], -1.0, 0.0), panel)
    w = tl.dot(panel, tl.trans(factor), input_precision="tf32x3")
    high = rounded(w, 13)
    return high, w - high


@triton.jit
def _swept(negated, row, first, own, every):
    """Rows of the negated matrix after a sweep, given the same rows of W, and all of them."""
    column = tl.arange(0, negated.shape[1])
    is_cleared = (row[:, None] & -PIVOTS == first) | (column[None, :] & -PIVOTS == first)
    negated = tl.where(is_cleared, 0.0, negated)
    negated = tl.dot(own[0], tl.trans(every[0]), negated, input_precision="tf32")
    negated = tl.dot(own[1], tl.trans(every[0]), negated, input_precision="tf32")
    return tl.dot(own[0], tl.trans(every[1]), negated, input_precision="tf32")


@triton.jit
def _invert_in_registers(matrix, DIM: tl.constexpr):
    BLOCKS: tl.constexpr = DIM // PIVOTS
    index, block = tl.arange(0, DIM), tl.arange(0, BLOCKS)
    cells = matrix + index[:, None] * DIM + index[None, :]
    negated = -tl.load(cells)
    for turn in tl.range(BLOCKS, num_stages=1):
        panel = -_pick(tl.reshape(negated, [DIM, BLOCKS, PIVOTS]), block[None, :, None] == turn, 1)
        pivots = _pick(tl.reshape(panel, [BLOCKS, PIVOTS, PIVOTS]), block[:, None, None] == turn, 0)
        w = _reduced(panel, index, turn * PIVOTS, _inverse_factor(pivots))
        negated = _swept(negated, index, turn * PIVOTS, w, w)
    tl.debug_barrier()
    tl.store(cells, negated)


@triton.jit
def _invert_in_memory(matrix, DIM: tl.constexpr, ROWS: tl.constexpr):
    index = tl.arange(0, DIM)
    for first in tl.range(0, DIM, PIVOTS, num_stages=1):
        sign = tl.where(first == 0, -1.0, 1.0)  # the first sweep negates the matrix
        pivot = first + tl.arange(0, PIVOTS)
        factor = _inverse_factor(-sign * tl.load(matrix + pivot[:, None] * DIM + pivot[None, :]))
        every = _reduced(-sign * tl.load(matrix + index[:, None] * DIM + pivot[None, :]), index, first, factor)
        for start in tl.range(0, DIM, ROWS, num_stages=1):
            row = start + tl.arange(0, ROWS)
            own = _reduced(-sign * tl.load(matrix + row[:, None] * DIM + pivot[None, :]), row, first, factor)
            cells = matrix + row[:, None] * DIM + index[None, :]
            swept = _swept(sign * tl.load(cells), row, first, own, every)
            tl.debug_barrier()
            tl.store(cells, swept)
        tl.debug_barrier()


@triton.jit(do_not_specialize=[])
def vdn_inverse(carry, write, DIM: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr):
    """B is multiplied `ROWS` rows and `STEP` columns at a time."""
    offset = tl.program_id(0).to(tl.int64) * DIM * DIM
    if DIM <= WIDEST:
        _invert_in_registers(carry + offset, DIM)
    else:
        _invert_in_memory(carry + offset, DIM, ROWS)
    for start in range(0, DIM, ROWS):
        at = write + offset + start * DIM
        rows = tl.load(at + tl.arange(0, ROWS)[:, None] * DIM + tl.arange(0, DIM)[None, :])
        tl.debug_barrier()  # X is written, and these rows are read
        store_times_carry(at, rows, carry + offset, STEP)
