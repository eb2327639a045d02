"""VDN's readout `G · unit(silu(q))` and its epilogue, with none of G, the queries or the readouts in global memory.

A program owns `span` tokens of one frame and head. Shared memory holds the frame's G, which it forms from two states,
and the steps of q and gate in flight. Memory bandwidth bounds it.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import load_rows, store_rows
from tileway.kernels_triton.common.scalars import ADDRESS, numbers
from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.vdn.vdn_numbers import inverse_rms
from tileway.kernels_triton.vdn.vdn_readout_parts import frame_tokens, narrowed, read
from tileway.kernels_triton.vdn.vdn_states import WINDOW, sources


@triton.jit(do_not_specialize=["weight", "weight_form", "per_frame", "span", *WINDOW])
def vdn_readout(
    q, gate, out, states, decays, weight: ADDRESS, weight_form, eps, per_frame, span,
    frames, heads, chunk, radius, dropped, slots,
    DIM: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    batch, frame, piece = unravel(tl.program_id(0) // heads, frames, tl.cdiv(per_frame, span))
    head = tl.program_id(0) % heads
    origin = sources(states, decays, batch, frame, head, frames, heads, chunk, radius, dropped, slots, DIM)
    whole = narrowed(origin, 0, DIM, WIDTH)
    weights = numbers(weight, weight_form, tl.arange(0, DIM), 1.0)[None, :]
    for first in tl.range(piece * span, tl.minimum(piece * span + span, per_frame), STEP, num_stages=STAGES):
        tokens = frame_tokens(frame, first, per_frame, STEP)
        rows, gates = load_rows(q, batch, head, tokens, DIM), load_rows(gate, batch, head, tokens, DIM)
        readouts = read(rows, whole, origin, q, batch, head, tokens, WIDTH)[0]
        store_rows(out, batch, head, tokens, readouts * inverse_rms(readouts, eps) * weights * gates.to(tl.float32))
