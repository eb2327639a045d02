"""The inverse `X = (I + A)⁻¹` of each frame and head, the product `J = B X`, and their backward.

The method is the symmetric sweep, `PIVOTS` columns at a time. Let `P = L Lᵀ` be the pivot block, and C its columns with
`−I` in the place of P. A sweep clears those rows and columns and subtracts `W Wᵀ`, where `W = C L⁻ᵀ`. After the last,
the matrix is `−X`. Going through L, and not `P⁻¹`, keeps a badly conditioned block from spoiling the rest. No pivot is
below 1 while β ≥ 0. A matrix that is not positive definite becomes NaN.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.vdn.split_matmul import fp16_scales, round_off_bits, split, split_dot

PIVOTS = tl.constexpr(16)
WIDEST = tl.constexpr(128)  # the widest matrix that registers hold
INVERSE_SCALE = tl.constexpr(1024.0)  # it takes X into fp16's range: no entry exceeds 1, unless some β is negative


@triton.jit
def _select(x, is_chosen, AXIS: tl.constexpr):
    """Returns the one chosen slice. As integers, the terms that the compiler knows to be 0 drop out of the sum."""
    return tl.sum(tl.where(is_chosen, x.to(tl.int32, bitcast=True), 0), AXIS).to(tl.float32, bitcast=True)


@triton.jit
def _inverse_cholesky(block):
    """Returns `L⁻¹`, by elimination. Each column that it clears is reused for that column of the result."""
    row = tl.arange(0, PIVOTS)[:, None]
    column = tl.arange(0, PIVOTS)[None, :]
    for j in tl.static_range(PIVOTS - 1):
        pivot_row = _select(block, row == j, 0)[None, :]
        pivot_column = _select(block, column == j, 1)[:, None]
        factor = tl.where(row > j, tl.fdiv(-pivot_column, _select(pivot_column, row == j, 0)[:, None]), 0.0)
        block = tl.where((column == j) & (row > j), factor, block + factor * pivot_row)
    pivots = _select(block, row == column, 1)[:, None]
    return tl.where(row > column, block, tl.where(row == column, 1.0, 0.0)) * tl.rsqrt(pivots)


@triton.jit
def _w_rows(panel, row, first, l_inverse):
    """Returns the panel's rows of W as two tf32 terms, since A has no bound that would fit it into fp16."""
    offset = row[:, None] - first
    is_pivot = (offset >= 0) & (offset < PIVOTS)
    panel = tl.where(is_pivot, tl.where(offset == tl.arange(0, PIVOTS)[None, :], -1.0, 0.0), panel)
    w = tl.dot(panel, tl.trans(l_inverse), input_precision="tf32x3")
    high = round_off_bits(w, 13)
    return high, w - high


@triton.jit
def _sweep(negated, row, first, own_w, all_w):
    """Returns rows of the negated matrix after a sweep, given the same rows of W, and all of W."""
    column = tl.arange(0, negated.shape[1])
    is_cleared = (row[:, None] & -PIVOTS == first) | (column[None, :] & -PIVOTS == first)
    # This selects integers, since Triton 3.9 crashes on a selection between floats that stay in tensor memory.
    negated = tl.where(is_cleared, 0, negated.to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    negated = tl.dot(own_w[0], tl.trans(all_w[0]), negated, input_precision="tf32")
    negated = tl.dot(own_w[1], tl.trans(all_w[0]), negated, input_precision="tf32")
    return tl.dot(own_w[0], tl.trans(all_w[1]), negated, input_precision="tf32")


@triton.jit
def _invert_in_registers(matrix, DIM: tl.constexpr):
    BLOCKS: tl.constexpr = DIM // PIVOTS
    index = tl.arange(0, DIM)
    block = tl.arange(0, BLOCKS)
    ptrs = matrix + index[:, None] * DIM + index[None, :]
    negated = -tl.load(ptrs)
    for step in tl.range(BLOCKS, num_stages=1):
        # Take this sweep's columns out of the matrix, and the pivot block out of them.
        panel = -_select(tl.reshape(negated, [DIM, BLOCKS, PIVOTS]), block[None, :, None] == step, 1)
        pivots = _select(tl.reshape(panel, [BLOCKS, PIVOTS, PIVOTS]), block[:, None, None] == step, 0)

        # Form W, and sweep.
        w = _w_rows(panel, index, step * PIVOTS, _inverse_cholesky(pivots))
        negated = _sweep(negated, index, step * PIVOTS, w, w)
    tl.debug_barrier()
    tl.store(ptrs, negated)


@triton.jit
def _invert_in_memory(matrix, DIM: tl.constexpr, ROWS: tl.constexpr):
    index = tl.arange(0, DIM)
    for first in tl.range(0, DIM, PIVOTS, num_stages=1):
        # Form all of W before any row changes. The first sweep also negates the matrix.
        sign = tl.where(first == 0, -1.0, 1.0)
        pivot = first + tl.arange(0, PIVOTS)
        l_inverse = _inverse_cholesky(-sign * tl.load(matrix + pivot[:, None] * DIM + pivot[None, :]))
        all_w = _w_rows(-sign * tl.load(matrix + index[:, None] * DIM + pivot[None, :]), index, first, l_inverse)

        # Sweep `ROWS` rows at a time. Every warp has read them before any overwrites them.
        for start in tl.range(0, DIM, ROWS, num_stages=1):
            row = start + tl.arange(0, ROWS)
            own_w = _w_rows(-sign * tl.load(matrix + row[:, None] * DIM + pivot[None, :]), row, first, l_inverse)
            ptrs = matrix + row[:, None] * DIM + index[None, :]
            swept = _sweep(sign * tl.load(ptrs), row, first, own_w, all_w)
            tl.debug_barrier()
            tl.store(ptrs, swept)
        tl.debug_barrier()


@triton.jit
def _store_times_inverse(out, rows, inverse, STEP: tl.constexpr):
    """Stores `rows · X` in the first rows of `out`, `STEP` columns at a time, with two fp16 terms of each factor."""
    ROWS: tl.constexpr = rows.shape[0]
    DIM: tl.constexpr = rows.shape[1]
    up, down = fp16_scales(tl.max(tl.abs(rows), 1))
    left = split(rows * up[:, None], tl.float16)
    for start in range(0, DIM, STEP):
        # X is symmetric, so its rows serve as its columns.
        column = start + tl.arange(0, STEP)
        right = split(tl.load(inverse + column[None, :] * DIM + tl.arange(0, DIM)[:, None]) * INVERSE_SCALE, tl.float16)
        acc = split_dot(left, right, tl.zeros([ROWS, STEP], tl.float32)) * (1 / INVERSE_SCALE)
        tl.store(out + tl.arange(0, ROWS)[:, None] * DIM + column[None, :], acc * down[:, None])


@triton.jit(do_not_specialize=[])
def vdn_inverse(carry, write, DIM: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr):
    """Turns `carry` from `I + A` into X, and `write` from B into J, in place.

    A program owns one matrix, in registers, or in global memory if it is wider than `WIDEST`. Shared memory only passes
    panels between warps. The chain of pivots, each of which waits for the last, bounds the speed.
    """
    offset = tl.program_id(0).to(tl.int64) * DIM * DIM
    if DIM <= WIDEST:
        _invert_in_registers(carry + offset, DIM)
    else:
        _invert_in_memory(carry + offset, DIM, ROWS)

    # J = B X, `ROWS` rows at a time.
    for start in range(0, DIM, ROWS):
        first_row = write + offset + start * DIM
        rows = tl.load(first_row + tl.arange(0, ROWS)[:, None] * DIM + tl.arange(0, DIM)[None, :])
        tl.debug_barrier()  # every warp has now written X and read these rows
        _store_times_inverse(first_row, rows, carry + offset, STEP)


@triton.jit
def _add_transposed_product(acc, left, right, row, STEP: tl.constexpr):
    """Adds those rows of `leftᵀ · right`. bf16 terms are enough: X then shrinks the errors along with the values."""
    DIM: tl.constexpr = acc.shape[1]
    for start in range(0, DIM, STEP):
        inner = (start + tl.arange(0, STEP)) * DIM
        lefts = split(tl.load(left + inner[None, :] + row[:, None]), tl.bfloat16)
        rights = split(tl.load(right + inner[:, None] + tl.arange(0, DIM)[None, :]), tl.bfloat16)
        acc = split_dot(lefts, rights, acc)
    return acc


@triton.jit(do_not_specialize=[])
def vdn_inverse_backward(
    d_carry, d_write, carry, write, da, db, DIM: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr
):
    """A program owns `ROWS` rows of dA and dB, and streams the factors through shared memory.

    Reading the factors bounds the speed.
    """
    SLABS: tl.constexpr = DIM // ROWS
    offset = (tl.program_id(0) // SLABS).to(tl.int64) * DIM * DIM
    first = tl.program_id(0) % SLABS * ROWS
    row = first + tl.arange(0, ROWS)

    # dA = −(X dX + Jᵀ dJ) X.
    acc = _add_transposed_product(tl.zeros([ROWS, DIM], tl.float32), carry + offset, d_carry + offset, row, STEP)
    acc = _add_transposed_product(acc, write + offset, d_write + offset, row, STEP)
    _store_times_inverse(da + offset + first * DIM, -acc, carry + offset, STEP)

    # dB = dJ X.
    rows = tl.load(d_write + offset + row[:, None] * DIM + tl.arange(0, DIM)[None, :])
    _store_times_inverse(db + offset + first * DIM, rows, carry + offset, STEP)
