"""`silu` and `unit` of fp32 `[tokens, DIM]`, and their backward."""

import triton
import triton.language as tl

from tileway.kernels_triton.rows import LOG2_E

FLOOR = tl.constexpr(1e-12)  # of a squared norm


@triton.jit
def _sigmoid(y):
    root = tl.rsqrt(1 + tl.exp2(y * -LOG2_E))  # a division would spend more instructions on checking its range
    return root * root


@triton.jit
def activated(y, L2NORM: tl.constexpr):
    z = y * _sigmoid(y)
    if L2NORM:
        z *= tl.rsqrt(tl.maximum(tl.sum(z * z, 1, keep_dims=True), FLOOR))
    return z


@triton.jit
def activated_backward(d, y, L2NORM: tl.constexpr):
    sigmoid = _sigmoid(y)
    z = y * sigmoid
    if L2NORM:
        squares = tl.sum(z * z, 1, keep_dims=True)
        factor = tl.rsqrt(tl.maximum(squares, FLOOR))
        along = tl.where(squares < FLOOR, 0.0, tl.sum(d * z, 1, keep_dims=True) * factor * factor)
        d = (d - z * along) * factor
    return d * (sigmoid + z * (1 - sigmoid))
