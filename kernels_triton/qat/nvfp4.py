"""NVFP4 fake quantisation: an exact form for any values, with its kernel, and a fast form for attention weights.

A group of 16 E2M1 values shares an E4M3 scale. Both forms round in fp32 and integer arithmetic, because SM80 has no
narrow floats to cast to.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.tiles import unravel

GROUP = tl.constexpr(16)
GROUPS = tl.constexpr(128)  # how many groups a program of `nvfp4_quantize` owns
EXPONENT = tl.constexpr(0x7F800000)
SIX = tl.constexpr(0x01C00000)  # the bits of 6 · 2⁻¹²⁶, the largest E2M1 value in the fast form's units
SIZES = ["groups", "tokens", "heads", "dim", "batch_stride", "token_stride", "head_stride", "column_stride"]


@triton.jit
def _round_to_nearest(x, FRACTION_BITS: tl.constexpr, LEAST_NORMAL: tl.constexpr, LARGEST: tl.constexpr):
    """Rounds `x >= 0` to a narrow float, ties to even, by adding a number whose last place is that float's."""
    x = tl.minimum(x, LARGEST)
    power = (x.to(tl.int32, bitcast=True) & EXPONENT).to(tl.float32, bitcast=True)
    magic = tl.maximum(power, LEAST_NORMAL) * (1 << (23 - FRACTION_BITS))
    return (x + magic) - magic


@triton.jit
def fake_quantize(x):
    """The exact form, which gives the reference's bits. Each row of `x` is one group."""
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    amax = tl.max(magnitude, 1, keep_dims=True)  # compared as integers, so that a NaN wins
    scale = _round_to_nearest(tl.div_rn(amax.to(tl.float32, bitcast=True), 6.0), 3, 2.0**-6, 448.0)
    inverse = tl.div_rn(1.0, tl.where(scale == 0, 1.0, scale))
    result = scale * _round_to_nearest(magnitude.to(tl.float32, bitcast=True) * inverse, 1, 1.0, 6.0)
    signed = (result.to(tl.int32, bitcast=True) | (bits ^ magnitude)).to(tl.float32, bitcast=True)
    return tl.where(amax > EXPONENT, float("nan"), signed)


@triton.jit
def weight_scale(group_max):
    """Returns 2¹²⁶ times the scale of a group of weights, for `quantize_weights`."""
    bits = (group_max * (2.0**-120 / 6)).to(tl.uint32, bitcast=True)
    return ((bits + (1 << 19)) >> 20 << 20).to(tl.float32, bitcast=True) * 2.0**123 * 2.0**123


@triton.jit
def quantize_weights(weights, scale):
    """The fast form, for weights in [0, 1]. `scale` comes from `weight_scale`, and broadcasts against them.

    Scaled so that a narrow float's least normal number is fp32's, its values are the fp32 values with a short fraction,
    subnormals included. Rounding is then an integer addition and a mask. Ties go up: a weight is approximate anyway.
    """
    root = tl.rsqrt(scale + 1.0)  # this is cheaper than a division, and the 1 is lost in any scale but 0
    bits = (weights * (root * root)).to(tl.uint32, bitcast=True)
    return (tl.minimum(bits + (1 << 21), SIX) >> 22 << 22).to(tl.float32, bitcast=True) * scale


@triton.jit(do_not_specialize=SIZES)
def nvfp4_quantize(
    x, out, groups, tokens, heads, dim, batch_stride, token_stride, head_stride, column_stride, ALIGNED: tl.constexpr
):
    """A program owns `GROUPS` consecutive groups of the contiguous result, and finds each in the strided input.

    Memory bandwidth bounds the speed. `ALIGNED` promises whole groups, each contiguous and aligned to 16 bytes.
    """
    group = tl.program_id(0).to(groups.dtype) * GROUPS + tl.arange(0, GROUPS)
    row = group // tl.cdiv(dim, GROUP)
    first_column = (group % tl.cdiv(dim, GROUP)).to(tl.int64) * GROUP
    batch, token, head = unravel(row, tokens, heads)
    source = batch.to(tl.int64) * batch_stride + token.to(tl.int64) * token_stride + head.to(tl.int64) * head_stride
    target = row.to(tl.int64) * dim
    columns = first_column[:, None] + tl.arange(0, GROUP)[None, :]
    mask = (group < groups)[:, None]
    if ALIGNED:
        source = tl.multiple_of(source, 8)
        target = tl.multiple_of(target, 8)
        ptrs = x + source[:, None] + columns
    else:
        mask &= columns < dim
        ptrs = x + source[:, None] + columns * column_stride
    values = tl.load(ptrs, mask=mask, other=0.0).to(tl.float32)
    tl.store(out + target[:, None] + columns, fake_quantize(values), mask=mask)
