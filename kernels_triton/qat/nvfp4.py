"""NVFP4 fake quantisation of attention weights, which lie in [0, 1].

Scaled so that a narrow float's least normal number is fp32's, its values are the fp32 values with a short fraction,
subnormals included. Rounding is then an integer addition and a mask. Ties go up: a weight is approximate anyway.
"""

import triton
import triton.language as tl

GROUP = tl.constexpr(16)
SIX = tl.constexpr(0x01C00000)  # the bits of 6 · 2⁻¹²⁶, the largest E2M1 value


@triton.jit
def weight_scale(top):
    """2¹²⁶ times the scale of a group whose largest weight is `top`."""
    bits = (top * (2.0**-120 / 6)).to(tl.uint32, bitcast=True)
    return ((bits + (1 << 19)) >> 20 << 20).to(tl.float32, bitcast=True) * 2.0**123 * 2.0**123


@triton.jit
def rounded_weights(weights, scale):
    """`scale` is from `weight_scale`, and broadcasts against `weights`."""
    root = tl.rsqrt(scale + 1.0)  # cheaper than a division; the 1 is lost in any scale but 0
    bits = (weights * (root * root)).to(tl.uint32, bitcast=True)
    return (tl.minimum(bits + (1 << 21), SIX) >> 22 << 22).to(tl.float32, bitcast=True) * scale
