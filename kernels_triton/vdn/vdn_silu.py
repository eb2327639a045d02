"""SiLU, and the scaling of each head to unit length.

A program owns `ROWS` tokens of one frame and head, and keeps nothing in shared memory. Memory bandwidth bounds it.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import load_rows, store_rows
from tileway.kernels_triton.vdn.rowwise import own_rows, silu_l2norm

CELLS = 4096  # ROWS · DIM, which makes four 16-byte loads for each thread


@triton.jit(do_not_specialize=["per_frame", "heads", "l2norm"])
def vdn_silu(x, out, per_frame, heads, l2norm, ROWS: tl.constexpr, DIM: tl.constexpr):
    frame, head, tokens = own_rows(per_frame, heads, ROWS)
    rows = load_rows(x, frame, head, tokens, DIM).to(tl.float32)
    store_rows(out, frame, head, tokens, silu_l2norm(rows, l2norm))
