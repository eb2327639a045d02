"""Products of fp32 matrices on tensor cores, with each factor split into a high and a low 16-bit term.

When a frame's keys are alike, a product with `(I + A)⁻¹` cancels by a factor of up to the number of tokens, so one
term's 8 or 11 bits would leave nothing. Two bf16 terms hold 16 bits. Two fp16 terms hold 22 at the same cost, once they
are scaled into fp16's range.
"""

import triton
import triton.language as tl


@triton.jit
def round_off_bits(x, BITS: tl.constexpr):
    """Rounds away the last `BITS` bits of fp32 `x`. A NaN may become 0 here, but it stays in the low term."""
    bits = x.to(tl.int32, bitcast=True) + (1 << BITS - 1)
    return (bits & -(1 << BITS)).to(tl.float32, bitcast=True)


@triton.jit
def split(x, TYPE: tl.constexpr):
    """Returns the high and the low term of `x`."""
    if TYPE.is_bf16():
        high = round_off_bits(x, 16)  # a cast there and back would compile to the slow, unpacked conversion
    else:
        high = x.to(TYPE).to(tl.float32)
    return high.to(TYPE), (x - high).to(TYPE)


@triton.jit
def fp16_scales(amax):
    """Returns the power of two that brings `amax` to between 2¹⁴ and 2¹⁵, and its reciprocal."""
    exponent = tl.maximum((amax.to(tl.int32, bitcast=True) >> 23 & 255) - 14, 1)
    return (254 - exponent << 23).to(tl.float32, bitcast=True), (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def split_dot(left, right, acc):
    """Both factors come from `split`. The small products go first, since tensor cores truncate their sums."""
    acc = tl.dot(left[1], right[0], acc)
    acc = tl.dot(left[0], right[1], acc)
    return tl.dot(left[0], right[0], acc)


@triton.jit
def bf16x3_dot(left, right, acc):
    """Multiplies two fp32 factors as three bf16 products."""
    return split_dot(split(left, tl.bfloat16), split(right, tl.bfloat16), acc)
