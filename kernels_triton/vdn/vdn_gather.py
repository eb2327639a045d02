"""The states on both sides of a frame's window, decayed to that frame and summed.

A program owns one frame and head. It multiplies out both decays, which shared memory hands round, and then walks the
state `ROWS` rows at a time. Its writes bound it: the frames of a chunk read the same states, and find them in L2.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import load_rows, store_rows
from tileway.kernels_triton.vdn.rowwise import clamp_to_floor

CELLS = 2048  # ROWS · DIM, at most
UNROLL = tl.constexpr(4)  # how many frames of α are in flight
RUN_TIME = ["alpha_frame", "alpha_head", "alpha_channel", "frames", "heads", "has_text", "is_bridged"]


@triton.jit
def _decay(alphas, step, first, count):
    """Multiplies the α of `count` frames, in fp64: in fp32, the roundings of values near 1 all lean the same way."""
    product = tl.full(alphas.shape, 1, tl.float64)
    for done in range(0, count, UNROLL):
        for more in tl.static_range(UNROLL):
            alpha = tl.load(alphas + (first + done + more).to(tl.int64) * step, mask=done + more < count, other=1.0)
            product *= clamp_to_floor(alpha.to(tl.float32)).to(tl.float64)
    return product.to(tl.float32)[None, :]


@triton.jit(do_not_specialize=RUN_TIME, do_not_specialize_on_alignment=["alpha"])
def vdn_gather(
    prefix,
    suffix,
    text,
    out,
    ends,  # int32 [frames, 2]: the first and the last frame of each window
    alpha,  # the next three arguments are its strides
    alpha_frame,
    alpha_head,
    alpha_channel,
    frames,
    heads,
    has_text,
    is_bridged,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
):
    # Multiply out the decays from both ends of the frame's window.
    frame = tl.program_id(0) // heads
    head = tl.program_id(0) % heads
    lo = tl.load(ends + 2 * frame)
    hi = tl.load(ends + 2 * frame + 1)
    alphas = alpha + head.to(tl.int64) * alpha_head + tl.arange(0, DIM).to(tl.int64) * alpha_channel
    left_decay = _decay(alphas, alpha_frame, lo, is_bridged * (frame + 1 - lo))
    right_decay = _decay(alphas, alpha_frame, frame, is_bridged * (hi + 1 - frame))

    has_left = lo > 0
    has_right = hi < frames - 1
    reads_text = (has_text != 0) & ((lo == 0) | (hi == frames - 1))
    for first in range(0, DIM, ROWS):
        # Load the states beside the window. Beyond an end of the video, the text's state or zeros stand in.
        rows = first + tl.arange(0, ROWS)
        left = load_rows(prefix, lo - 1, head, tl.where(has_left, rows, -1), DIM).to(tl.float32)
        right = load_rows(suffix, hi + 1, head, tl.where(has_right, rows, -1), DIM).to(tl.float32)
        beyond = load_rows(text, frame, head, tl.where(reads_text, rows, -1), DIM).to(tl.float32)

        # Decay and add them.
        state = tl.where(has_left, left, beyond) * left_decay + tl.where(has_right, right, beyond) * right_decay
        store_rows(out, frame, head, rows, state)
