"""The gradients of `X = (I + A)⁻¹` and `J = B X`: `dA = −(X dX + Jᵀ dJ) X` and `dB = dJ X`.

A program owns `ROWS` rows of both, and streams the factors through shared memory. Reading them bounds the speed.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.vdn.vdn_terms import product, split, store_times_carry


@triton.jit
def _add_transposed_product(total, left, right, row, STEP: tl.constexpr):
    """Adds those rows of `leftᵀ · right`. bf16 terms are enough: X then shrinks the errors along with the values."""
    DIM: tl.constexpr = total.shape[1]
    for start in range(0, DIM, STEP):
        inner = (start + tl.arange(0, STEP)) * DIM
        lefts = split(tl.load(left + inner[None, :] + row[:, None]), tl.bfloat16)
        rights = split(tl.load(right + inner[:, None] + tl.arange(0, DIM)[None, :]), tl.bfloat16)
        total = product(lefts, rights, total)
    return total


@triton.jit(do_not_specialize=[])
def vdn_inverse_backward(
    d_carry, d_write, carry, write, da, db, DIM: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr
):
    SLABS: tl.constexpr = DIM // ROWS
    offset = (tl.program_id(0) // SLABS).to(tl.int64) * DIM * DIM
    first = tl.program_id(0) % SLABS * ROWS
    row = first + tl.arange(0, ROWS)

    total = _add_transposed_product(tl.zeros([ROWS, DIM], tl.float32), carry + offset, d_carry + offset, row, STEP)
    total = _add_transposed_product(total, write + offset, d_write + offset, row, STEP)
    store_times_carry(da + offset + first * DIM, -total, carry + offset, STEP)
    rows = tl.load(d_write + offset + row[:, None] * DIM + tl.arange(0, DIM)[None, :])
    store_times_carry(db + offset + first * DIM, rows, carry + offset, STEP)
