"""The products of α on a frame's two bridges, as `[batch, frames, heads, 2, DIM]`.

A program owns one of them, and needs no shared memory. The launch itself is most of its time.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.vdn.vdn_numbers import floored
from tileway.kernels_triton.vdn.vdn_states import WINDOW, cell_of, mirrored, source


@triton.jit(do_not_specialize=[*WINDOW, "is_bridged"])
def vdn_states_decay(alpha, decays, is_bridged, frames, heads, chunk, radius, dropped, DIM: tl.constexpr):
    batch, frame, head = unravel(tl.program_id(0) // 2, frames, heads)
    side, keys = tl.program_id(0) % 2, tl.arange(0, DIM)
    entry = source(frame, side, frames, chunk, radius, dropped)[1]
    decay = tl.full((DIM,), 1.0, tl.float32)
    for position in range(entry, (mirrored(frame, side, frames) + 1) * is_bridged):
        factor = tl.load(alpha + cell_of(batch, mirrored(position, side, frames), head, frames, heads) * DIM + keys)
        decay *= floored(factor)
    tl.store(decays + tl.program_id(0).to(tl.int64) * DIM + keys, decay)
