"""Products of fp32 matrices on tensor cores, each factor as the sum of a high and a low term.

When a frame's keys are alike, a product with `(I + A)⁻¹` cancels by a factor of up to the number of tokens, so one
term's 8 or 11 bits would leave nothing. Two bf16 terms hold 16 bits. Two fp16 terms hold 22 at the same cost, once they
are scaled into fp16's range.
"""

import triton
import triton.language as tl

CARRY_SCALE = tl.constexpr(1024.0)  # no entry of an inverse exceeds 1, unless some β is negative


@triton.jit
def rounded(x, DROPPED: tl.constexpr):
    """fp32 `x` without its last `DROPPED` bits. A NaN may become 0 here, but it stays in the low term."""
    bits = x.to(tl.int32, bitcast=True) + (1 << DROPPED - 1)
    return (bits & -(1 << DROPPED)).to(tl.float32, bitcast=True)


@triton.jit
def split(x, TYPE: tl.constexpr):
    if TYPE.is_bf16():
        high = rounded(x, 16)  # a cast there and back would compile to the slow, unpacked conversion
    else:
        high = x.to(TYPE).to(tl.float32)
    return high.to(TYPE), (x - high).to(TYPE)


@triton.jit
def fp16_scales(largest):
    """The power of two that brings `largest` to between 2¹⁴ and 2¹⁵, and its reciprocal."""
    exponent = tl.maximum((largest.to(tl.int32, bitcast=True) >> 23 & 255) - 14, 1)
    return (254 - exponent << 23).to(tl.float32, bitcast=True), (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def product(left, right, total):
    """Both factors are pairs of terms. The small products go first, since tensor cores truncate their sums."""
    total = tl.dot(left[1], right[0], total)
    total = tl.dot(left[0], right[1], total)
    return tl.dot(left[0], right[0], total)


@triton.jit
def add_bf16_product(total, left, right):
    """Both factors are fp32."""
    return product(split(left, tl.bfloat16), split(right, tl.bfloat16), total)


@triton.jit
def store_times_carry(out, rows, carry, STEP: tl.constexpr):
    """`out[:len(rows)] = rows · carry`, `STEP` columns at a time. `carry` is an inverse, and symmetric."""
    ROWS: tl.constexpr = rows.shape[0]
    DIM: tl.constexpr = rows.shape[1]
    up, down = fp16_scales(tl.max(tl.abs(rows), 1))
    left = split(rows * up[:, None], tl.float16)
    for start in range(0, DIM, STEP):
        column = start + tl.arange(0, STEP)
        right = split(tl.load(carry + column[None, :] * DIM + tl.arange(0, DIM)[:, None]) * CARRY_SCALE, tl.float16)
        total = product(left, right, tl.zeros([ROWS, STEP], tl.float32)) * (1 / CARRY_SCALE)
        tl.store(out + tl.arange(0, ROWS)[:, None] * DIM + column[None, :], total * down[:, None])
