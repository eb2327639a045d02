"""What VDN's kernels share that work token by token: which rows a program owns, and the arithmetic on them in fp32."""

import triton
import triton.language as tl

from tileway.kernels_triton.common.softmax import LOG2_E
from tileway.kernels_triton.common.tiles import unravel

FLOOR = tl.constexpr(1e-12)  # a squared norm, and α on a bridge, are clamped to at least this


@triton.jit
def own_rows(per_frame, heads, ROWS: tl.constexpr):
    """This program's frame, head and tokens, with -1 for padding. Neighbouring programs have neighbouring heads."""
    frame, strip, head = unravel(tl.program_id(0), tl.cdiv(per_frame, ROWS), heads)
    tokens = strip * ROWS + tl.arange(0, ROWS)
    return frame, head, tl.where(tokens < per_frame, tokens, -1)


@triton.jit
def clamp_to_floor(x):
    """Unlike `tl.maximum`, this keeps a NaN."""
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
def silu_l2norm(x, l2norm):
    """Applies SiLU, and then scales each row to unit length if the run-time flag `l2norm` is set."""
    y = silu(x)
    if l2norm != 0:
        y *= tl.rsqrt(clamp_to_floor(tl.sum(y * y, 1, keep_dims=True)))
    return y


@triton.jit
def inverse_rms(rows, eps):
    return tl.rsqrt(tl.sum(rows * rows, 1, keep_dims=True) * (1 / rows.shape[1]) + eps)
