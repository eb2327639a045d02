"""The four operands of a frame's statistics, from one read of k and v. Each is a copy or a single product, so exact.

A program owns `ROWS` tokens of one frame and head. Shared memory only regroups values between 16-bit and 32-bit rows.
Memory bandwidth bounds it, and three quarters of the bytes are writes.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import load_rows, store_rows
from tileway.kernels_triton.vdn.rowwise import own_rows

CELLS = 2048  # ROWS · DIM
RUN_TIME = ["beta_frame", "beta_token", "beta_head", "per_frame", "heads"]


@triton.jit(do_not_specialize=RUN_TIME, do_not_specialize_on_alignment=["beta"])
def vdn_stats_prep(
    key,
    value,
    k_out,
    k_wide,
    k_scaled,
    v_scaled,
    beta,
    beta_frame,
    beta_token,
    beta_head,
    per_frame,
    heads,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
):
    frame, head, tokens = own_rows(per_frame, heads, ROWS)
    k = load_rows(key, frame, head, tokens, DIM)
    v = load_rows(value, frame, head, tokens, DIM)
    ptrs = beta + frame.to(tl.int64) * beta_frame + head.to(tl.int64) * beta_head + tokens.to(tl.int64) * beta_token
    betas = tl.load(ptrs, mask=tokens >= 0, other=0.0).to(tl.float32)[:, None]

    store_rows(k_out, frame, head, tokens, k)
    store_rows(k_wide, frame, head, tokens, k.to(tl.float32))
    store_rows(k_scaled, frame, head, tokens, k.to(tl.float32) * betas)
    store_rows(v_scaled, frame, head, tokens, v.to(tl.float32) * betas)
