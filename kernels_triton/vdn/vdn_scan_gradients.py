"""The gradients of a frame's carry, write and α, from both scans' states before it and their gradients after it.

A program owns `WIDTH` rows of `dT = Σ stateᵀ · d_state` for one frame and head. Shared memory holds `STEP` rows of the
four matrices for each step in flight. Memory bandwidth bounds it.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.vdn.vdn_numbers import FLOOR
from tileway.kernels_triton.vdn.vdn_states import WINDOW, cell_of, mirrored, slot_of, source
from tileway.kernels_triton.vdn.vdn_terms import add_bf16_product

SPAN = tl.constexpr(16)  # frames of a window that are read at a time


@triton.jit
def _bridged(d_logs, batch, frame, head, keys, frames, heads, chunk, radius, dropped, DIM: tl.constexpr):
    """The sum of `d_logs` over the bridges that cross a frame: side 0's of later frames, and side 1's of earlier."""
    total = tl.zeros((SPAN, keys.shape[0]), tl.float32)
    for side in tl.static_range(2):
        end = frames - source(frame, 1 - side, frames, chunk, radius, dropped)[1]
        for first in range(mirrored(frame, side, frames), end, SPAN):
            positions = first + tl.arange(0, SPAN)[:, None]
            cells = cell_of(batch, mirrored(positions, side, frames), head, frames, heads)
            total += tl.load(d_logs + (cells * 2 + side) * DIM + keys[None, :], mask=positions < end, other=0.0)
    return tl.sum(total, 0)


@triton.jit(do_not_specialize=["is_bridged", *WINDOW])
def vdn_scan_gradients(
    states, d_states, d_logs, carry, alpha, d_carry, d_write, d_alpha, is_bridged,
    frames, heads, chunk, radius, dropped, slots,
    DIM: tl.constexpr, STEP: tl.constexpr, WIDTH: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = DIM * DIM
    batch, frame, head = unravel(tl.program_id(0) // (DIM // WIDTH), frames, heads)
    first_key = tl.program_id(0) % (DIM // WIDTH) * WIDTH
    keys, columns = first_key + tl.arange(0, WIDTH), tl.arange(0, DIM)[None, :]
    cell = cell_of(batch, frame, head, frames, heads)
    left = slot_of(batch, head, 0, frame, heads, slots) * SIZE
    right = slot_of(batch, head, 1, frames - 1 - frame, heads, slots) * SIZE
    total = tl.zeros((WIDTH, DIM), tl.float32)
    for first in tl.range(0, DIM, STEP, num_stages=STAGES):
        rows = (first + tl.arange(0, STEP)[:, None]) * DIM
        d_left = tl.load(d_states + (left + SIZE) + (rows + columns))
        d_right = tl.load(d_states + (right + SIZE) + (rows + columns))
        tl.store(d_write + cell * SIZE + (rows + columns), d_left + d_right, mask=first_key == 0)
        across = (first + tl.arange(0, STEP)[None, :]) * DIM + keys[:, None]
        total = add_bf16_product(total, tl.load(states + left + across), d_left)
        total = add_bf16_product(total, tl.load(states + right + across), d_right)

    own = keys[:, None] * DIM + columns
    alphas = tl.load(alpha + cell * DIM + keys)
    tl.store(d_carry + cell * SIZE + own, total * alphas[:, None])
    through_scans = tl.sum(total * tl.load(carry + cell * SIZE + own), 1)
    # Each term has this α as a factor, so dividing by it loses nothing.
    d_log = _bridged(d_logs, batch, frame, head, keys, frames, heads, chunk, radius, dropped, DIM)
    through_bridges = tl.where((alphas < FLOOR) | (is_bridged == 0), 0.0, d_log / tl.maximum(alphas, FLOOR))
    tl.store(d_alpha + cell * DIM + keys, through_scans + through_bridges)
