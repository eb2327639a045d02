"""The RMS norm of each head's readout, times a weight and a gate.

A program owns `ROWS` tokens of one frame and head. Shared memory only hands the weight round. Memory bandwidth
bounds it.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import load_rows, store_rows
from tileway.kernels_triton.vdn.rowwise import inverse_rms, own_rows

CELLS = 2048  # ROWS · DIM, which makes four 16-byte loads for each thread


@triton.jit(do_not_specialize=["weight_step", "per_frame", "heads"], do_not_specialize_on_alignment=["weight"])
def vdn_epilogue(readout, gate, out, weight, weight_step, eps, per_frame, heads, ROWS: tl.constexpr, DIM: tl.constexpr):
    frame, head, tokens = own_rows(per_frame, heads, ROWS)
    rows = load_rows(readout, frame, head, tokens, DIM).to(tl.float32)
    gates = load_rows(gate, frame, head, tokens, DIM).to(tl.float32)
    weights = tl.load(weight + tl.arange(0, DIM).to(tl.int64) * weight_step).to(tl.float32)
    store_rows(out, frame, head, tokens, rows * inverse_rms(rows, eps) * weights[None, :] * gates)
