"""Five taps across frames, then the activation of `vdn_silu.py`.

A program owns `ROWS` tokens of one head and walks them through all frames, so it reads each once. The four sums that
are under way stay in registers, and shared memory holds the frames fetched ahead. Memory bandwidth bounds it.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import load_rows, store_rows
from tileway.kernels_triton.vdn.rowwise import own_rows, silu_l2norm

CELLS = 1024  # ROWS · DIM: each thread has the taps and sums of eight channels
STAGES = tl.constexpr(5)
RUN_TIME = ["weight_channel", "weight_tap", "frames", "per_frame", "heads", "l2norm"]


@triton.jit
def _load_tap(first, stride, TAP: tl.constexpr):
    return tl.load(first + TAP * stride.to(tl.int64)).to(tl.float32)


@triton.jit(do_not_specialize=RUN_TIME, do_not_specialize_on_alignment=["weight"])
def vdn_temporal_conv(
    x, out, weight, weight_channel, weight_tap, frames, per_frame, heads, l2norm, ROWS: tl.constexpr, DIM: tl.constexpr
):
    _frame, head, tokens = own_rows(per_frame, heads, ROWS)
    first = weight + (head.to(tl.int64) * DIM + tl.arange(0, DIM)[None, :]) * weight_channel
    w0 = _load_tap(first, weight_tap, 0)
    w1 = _load_tap(first, weight_tap, 1)
    w2 = _load_tap(first, weight_tap, 2)
    w3 = _load_tap(first, weight_tap, 3)
    w4 = _load_tap(first, weight_tap, 4)

    # `sum<n>` holds taps 0 to n of the result that the next frame gives its tap n + 1.
    zeros = tl.zeros((ROWS, DIM), tl.float32)
    sum0, sum1, sum2, sum3 = zeros, zeros, zeros, zeros
    for step in tl.range(frames + 2, num_stages=STAGES):
        # Load a frame. Two frames of zeros follow the last.
        frame = tl.cast(step, tl.int64)
        rows = load_rows(x, frame, head, tl.where(step < frames, tokens, -1), DIM).to(tl.float32)

        # Its last tap finishes the frame two before it, and its other taps advance the four sums.
        store_rows(out, frame - 2, head, tl.where(step >= 2, tokens, -1), silu_l2norm(sum3 + w4 * rows, l2norm))
        sum0, sum1, sum2, sum3 = w0 * rows, sum0 + w1 * rows, sum1 + w2 * rows, sum2 + w3 * rows
