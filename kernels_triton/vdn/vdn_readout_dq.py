"""dq and each frame's dG, from what `vdn_readout_backward.py` leaves.

A program owns `WIDTH` key channels of one frame and head, and keeps its part of dG in registers. Shared memory holds
its part of G, and the steps of q and `d_readouts` in flight. Memory bandwidth bounds it: the programs of a frame are
neighbours, so that they share `d_readouts` in L2.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import addresses, load_rows
from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.vdn.vdn_numbers import sigmoid
from tileway.kernels_triton.vdn.vdn_readout_parts import frame_tokens, load_strip
from tileway.kernels_triton.vdn.vdn_states import WINDOW, cell_of, gathered, sources


@triton.jit(do_not_specialize=["per_frame", *WINDOW])
def vdn_readout_dq(
    q, d_readouts, dq, notes, d_gathered, states, decays, per_frame, frames, heads, chunk, radius, dropped, slots,
    DIM: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    batch, frame, head = unravel(tl.program_id(0) // (DIM // WIDTH), frames, heads)
    cell, first_key = cell_of(batch, frame, head, frames, heads), tl.program_id(0) % (DIM // WIDTH) * WIDTH
    keys = first_key + tl.arange(0, WIDTH)[None, :]
    origin = sources(states, decays, batch, frame, head, frames, heads, chunk, radius, dropped, slots, DIM)
    state = gathered(origin, first_key, DIM, WIDTH).to(tl.bfloat16)
    d_state = tl.zeros((DIM, WIDTH), tl.float32)
    for first in tl.range(0, per_frame, STEP, num_stages=STAGES):
        tokens = frame_tokens(frame, first, per_frame, STEP)
        noted = notes + cell * 2 * per_frame + first + tl.arange(0, STEP)
        inverse = tl.load(noted, mask=tokens >= 0, other=0.0)[:, None]
        along = tl.load(noted + per_frame, mask=tokens >= 0, other=0.0)[:, None]
        y = load_strip(q, batch, head, tokens, first_key, WIDTH).to(tl.float32)
        d_rows = load_rows(d_readouts, batch, head, tokens, DIM)
        d_queries = tl.dot(d_rows, state)
        y += d_queries * 0.0  # gives it the matmul's layout: Triton would otherwise compute what follows in two
        gain = sigmoid(y)
        queries = y * gain * inverse
        slope = gain * inverse + queries * (1 - gain)
        d_state = tl.dot(tl.trans(d_rows), queries.to(tl.bfloat16), d_state)
        at = addresses(dq, batch, head, tokens[:, None], keys)
        tl.store(at, (d_queries - queries * along) * slope, mask=tokens[:, None] >= 0)
    tl.store(d_gathered + cell * (DIM * DIM) + tl.arange(0, DIM)[:, None] * DIM + keys, d_state)
