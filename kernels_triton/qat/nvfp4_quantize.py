"""NVFP4 fake quantisation, to the bit.

A program owns `GROUPS` consecutive groups of 16 of the contiguous result, and finds each in the strided input. Memory
bandwidth bounds the speed. Rounding is plain fp32 arithmetic, because SM80 has no narrow floats to cast to.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.qat.nvfp4 import GROUP

GROUPS = tl.constexpr(128)
EXPONENT = tl.constexpr(0x7F800000)
SIZES = ["groups", "tokens", "heads", "dim", "batch_stride", "token_stride", "head_stride", "column_stride"]


@triton.jit
def _nearest(x, FRACTION_BITS: tl.constexpr, LEAST_NORMAL: tl.constexpr, LARGEST: tl.constexpr):
    """Rounds `x >= 0` to a narrow float, ties to even, by adding a number whose last place is that float's."""
    x = tl.minimum(x, LARGEST)
    power = (x.to(tl.int32, bitcast=True) & EXPONENT).to(tl.float32, bitcast=True)
    magic = tl.maximum(power, LEAST_NORMAL) * (1 << (23 - FRACTION_BITS))
    return (x + magic) - magic


@triton.jit
def quantized(x):
    bits = x.to(tl.int32, bitcast=True)
    magnitude = bits & 0x7FFFFFFF
    top = tl.max(magnitude, 1, keep_dims=True)  # as integers, so that a NaN wins
    scale = _nearest(tl.div_rn(top.to(tl.float32, bitcast=True), 6.0), 3, 2.0**-6, 448.0)
    inverse = tl.div_rn(1.0, tl.where(scale == 0, 1.0, scale))
    result = scale * _nearest(magnitude.to(tl.float32, bitcast=True) * inverse, 1, 1.0, 6.0)
    signed = (result.to(tl.int32, bitcast=True) | (bits ^ magnitude)).to(tl.float32, bitcast=True)
    return tl.where(top > EXPONENT, float("nan"), signed)


@triton.jit(do_not_specialize=SIZES)
def nvfp4_quantize(
    x, out, groups, tokens, heads, dim, batch_stride, token_stride, head_stride, column_stride, ALIGNED: tl.constexpr
):
    """`ALIGNED` promises whole groups, each contiguous and aligned to 16 bytes."""
    group = tl.program_id(0).to(groups.dtype) * GROUPS + tl.arange(0, GROUPS)
    row, first = group // tl.cdiv(dim, GROUP), (group % tl.cdiv(dim, GROUP)).to(tl.int64) * GROUP
    batch, token, head = unravel(row, tokens, heads)
    source = batch.to(tl.int64) * batch_stride + token.to(tl.int64) * token_stride + head.to(tl.int64) * head_stride
    target = row.to(tl.int64) * dim
    columns = first[:, None] + tl.arange(0, GROUP)[None, :]
    exists = (group < groups)[:, None]
    if ALIGNED:
        source, target = tl.multiple_of(source, 8), tl.multiple_of(target, 8)
        at = x + source[:, None] + columns
    else:
        exists &= columns < dim
        at = x + source[:, None] + columns * column_stride
    values = tl.load(at, mask=exists, other=0.0).to(tl.float32)
    tl.store(out + target[:, None] + columns, quantized(values), mask=exists)
