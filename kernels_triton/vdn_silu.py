"""SiLU, and the scaling of each head to unit length.

A program owns `ROWS` tokens of one frame and head, and keeps nothing in shared memory. Memory bandwidth bounds it.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.rows import load_rows, store_rows
from tileway.kernels_triton.tiles import unravel
from tileway.kernels_triton.vdn_numbers import floored

CELLS = 4096  # ROWS · DIM: four 16-byte loads for each thread


@triton.jit
def own_rows(per_frame, heads, ROWS: tl.constexpr):
    """This program's frame, head and tokens, as `rows.py` takes them. Neighbouring programs have neighbouring heads."""
    frame, strip, head = unravel(tl.program_id(0), tl.cdiv(per_frame, ROWS), heads)
    tokens = strip * ROWS + tl.arange(0, ROWS)
    return frame, head, tl.where(tokens < per_frame, tokens, -1)


@triton.jit
def activated(x, l2norm):
    y = x / (1 + tl.exp(-x))
    if l2norm != 0:
        y *= tl.rsqrt(floored(tl.sum(y * y, 1, keep_dims=True)))
    return y


@triton.jit(do_not_specialize=["per_frame", "heads", "l2norm"])
def vdn_silu(x, out, per_frame, heads, l2norm, ROWS: tl.constexpr, DIM: tl.constexpr):
    frame, head, tokens = own_rows(per_frame, heads, ROWS)
    store_rows(out, frame, head, tokens, activated(load_rows(x, frame, head, tokens, DIM).to(tl.float32), l2norm))
