"""The backward of the readout's epilogue: d_gate, each frame's share of the weight's gradient, and `d_readouts`.

As in `vdn_readout.py`, but a program owns a whole frame of one head. Memory bandwidth bounds it. The registers have no
room left for dG, so `vdn_readout_dq.py` goes on from `d_readouts`, which are bf16 for its range, and from
`notes [batch, frames, heads, 2, per_frame]`: the factor that normalised each query, and `d_query · query`.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import load_rows, store_rows
from tileway.kernels_triton.common.scalars import ADDRESS, numbers
from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.vdn.vdn_numbers import inverse_rms
from tileway.kernels_triton.vdn.vdn_readout_parts import frame_tokens, narrowed, read
from tileway.kernels_triton.vdn.vdn_states import WINDOW, cell_of, sources


@triton.jit(do_not_specialize=["weight", "weight_form", "per_frame", *WINDOW])
def vdn_readout_backward(
    q, gate, d_out, d_gate, d_readouts, notes, d_weights, states, decays, weight: ADDRESS, weight_form, eps, per_frame,
    frames, heads, chunk, radius, dropped, slots,
    DIM: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    batch, frame, head = unravel(tl.program_id(0), frames, heads)
    cell = cell_of(batch, frame, head, frames, heads)
    origin = sources(states, decays, batch, frame, head, frames, heads, chunk, radius, dropped, slots, DIM)
    whole = narrowed(origin, 0, DIM, WIDTH)
    weights = numbers(weight, weight_form, tl.arange(0, DIM), 1.0)[None, :]
    d_weight = tl.zeros((STEP // 16, 8, DIM), tl.float32)  # in the loop, only the rows of one thread are summed
    for first in tl.range(0, per_frame, STEP, num_stages=STAGES):
        tokens = frame_tokens(frame, first, per_frame, STEP)
        rows = load_rows(q, batch, head, tokens, DIM)
        readouts, inverse, is_clamped = read(rows, whole, origin, q, batch, head, tokens, WIDTH)
        is_token = tokens[:, None] >= 0
        factor = tl.where(is_token, inverse_rms(readouts, eps), 0.0)  # with no eps, that of padding is infinite
        # Multiplied by each other first, d_out and gate would get no swizzle in shared memory.
        d_rows = load_rows(d_out, batch, head, tokens, DIM).to(tl.float32) * factor
        d_weighted = d_rows * load_rows(gate, batch, head, tokens, DIM).to(tl.float32)
        d_weight += tl.sum(tl.reshape(d_weighted * readouts, (STEP // 16, 2, 8, DIM)), 1)
        d_direct = d_weighted * weights
        overlap = tl.sum(d_direct * readouts, 1, keep_dims=True) * factor * factor
        store_rows(d_gate, batch, head, tokens, d_rows * readouts * weights)
        store_rows(d_readouts, batch, head, tokens, d_direct - readouts * (overlap * (1 / DIM)))
        noted = notes + cell * 2 * per_frame + first + tl.arange(0, STEP)[:, None]
        tl.store(noted, inverse, mask=is_token)
        # But for eps the output ignores a query's length, so this sum needs no cancelling terms.
        tl.store(noted + per_frame, tl.where(is_clamped, 0.0, overlap * eps), mask=is_token)
    tl.store(d_weights + cell * DIM + tl.arange(0, DIM), tl.sum(tl.sum(d_weight, 1), 0))
