"""The backward of `vdn_states.gathered`: the gradients of the boundaries' states, and of the decays' logarithms.

A program owns `WIDTH` key channels of one boundary, and walks the frames that read it. Shared memory serves only the
sums over rows. Memory bandwidth bounds it: a head's two sides are neighbours, so that the second finds dG in L2.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.vdn.vdn_states import WINDOW, cell_of, lead, mirrored, slot_of


@triton.jit(do_not_specialize=["boundaries", *WINDOW])
def vdn_states_backward(
    d_gathered, states, decays, d_boundaries, d_logs, boundaries, frames, heads, chunk, radius, dropped, slots,
    DIM: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    item = tl.program_id(0) // (DIM // WIDTH)
    batch, head, side = unravel(item // boundaries, heads, 2)
    boundary = item % boundaries
    keys = tl.program_id(0) % (DIM // WIDTH) * WIDTH + tl.arange(0, WIDTH)[None, :]
    own = tl.arange(0, DIM)[:, None] * DIM + keys
    entry = boundary * chunk - lead(side, frames, chunk, dropped)
    state = tl.load(states + slot_of(batch, head, side, tl.maximum(entry, 0), heads, slots) * (DIM * DIM) + own)
    total = tl.zeros((DIM, WIDTH), tl.float32)
    first = entry + radius * chunk
    for position in range(tl.where(boundary == 0, 0, first), tl.minimum(first + chunk, frames)):
        cell = cell_of(batch, mirrored(position, side, frames), head, frames, heads)
        bridge = (cell * 2 + side) * DIM + keys
        d_state, decay = tl.load(d_gathered + cell * (DIM * DIM) + own), tl.load(decays + bridge)
        total += d_state * decay
        tl.store(d_logs + bridge, tl.sum(d_state * state, 0, keep_dims=True) * decay)
    tl.store(d_boundaries + item.to(tl.int64) * (DIM * DIM) + own, total)
