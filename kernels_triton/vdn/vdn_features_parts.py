"""`silu` and `unit` of fp32 `[tokens, DIM]`, and their backward."""

import triton
import triton.language as tl

from tileway.kernels_triton.vdn.vdn_numbers import FLOOR, sigmoid, silu


@triton.jit
def activated(y, L2NORM: tl.constexpr):
    z = silu(y)
    if L2NORM:
        z *= tl.rsqrt(tl.maximum(tl.sum(z * z, 1, keep_dims=True), FLOOR))
    return z


@triton.jit
def activated_backward(d, y, L2NORM: tl.constexpr):
    gain = sigmoid(y)
    z = y * gain
    if L2NORM:
        squares = tl.sum(z * z, 1, keep_dims=True)
        factor = tl.rsqrt(tl.maximum(squares, FLOOR))
        along = tl.where(squares < FLOOR, 0.0, tl.sum(d * z, 1, keep_dims=True) * factor * factor)
        d = (d - z * along) * factor
    return d * (gain + z * (1 - gain))
