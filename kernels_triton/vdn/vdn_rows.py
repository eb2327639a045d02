"""What VDN's kernels that go token by token share: which rows a program owns, and the stages' activation."""

import triton
import triton.language as tl

from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.vdn.vdn_numbers import floored, silu


@triton.jit
def own_rows(per_frame, heads, ROWS: tl.constexpr):
    """This program's frame, head and tokens, as `rows.py` takes them. Neighbouring programs have neighbouring heads."""
    frame, strip, head = unravel(tl.program_id(0), tl.cdiv(per_frame, ROWS), heads)
    tokens = strip * ROWS + tl.arange(0, ROWS)
    return frame, head, tl.where(tokens < per_frame, tokens, -1)


@triton.jit
def activated(x, l2norm):
    y = silu(x)
    if l2norm != 0:
        y *= tl.rsqrt(floored(tl.sum(y * y, 1, keep_dims=True)))
    return y
