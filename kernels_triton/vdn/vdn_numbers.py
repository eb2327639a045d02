"""Arithmetic on fp32 values that VDN's kernels share."""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import LOG2_E

FLOOR = tl.constexpr(1e-12)  # of a squared norm, and of α on a bridge


@triton.jit
def floored(x):
    """Unlike `tl.maximum`, it keeps a NaN."""
    return tl.where(x < FLOOR, FLOOR, x)


@triton.jit
def sigmoid(y):
    root = tl.rsqrt(1 + tl.exp2(y * -LOG2_E))  # a division would spend more instructions on checking its range
    return root * root


@triton.jit
def silu(x):
    y = x.to(tl.float32)
    return y * sigmoid(y)


@triton.jit
def inverse_rms(rows, eps):
    return tl.rsqrt(tl.sum(rows * rows, 1, keep_dims=True) * (1 / rows.shape[1]) + eps)
