"""Both scans of VDN's states over the frames, and their backward. `states.py` says how the states are kept."""

import triton
import triton.language as tl

from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.vdn.rowwise import FLOOR
from tileway.kernels_triton.vdn.split_matmul import bf16x3_dot
from tileway.kernels_triton.vdn.states import WINDOW, boundary_of, frame_index, mirrored, missing_frames, state_index

SPAN = tl.constexpr(16)  # how many frames' bridges are read at a time


@triton.jit
def _apply_carry(state, carry, WIDTH: tl.constexpr):
    """Returns `carry · state`. A carry that shared memory cannot hold is taken `WIDTH` columns at a time."""
    DIM: tl.constexpr = state.shape[0]
    ptrs = carry + tl.arange(0, DIM)[:, None] * DIM + tl.arange(0, WIDTH)[None, :]
    acc = tl.zeros_like(state)
    if WIDTH == DIM:
        acc = bf16x3_dot(tl.load(ptrs), state, acc)
    else:
        strips = tl.reshape(state, (DIM // WIDTH, WIDTH, state.shape[1]))
        for strip in range(DIM // WIDTH):
            is_chosen = tl.arange(0, DIM // WIDTH)[:, None, None] == strip
            chosen = tl.sum(tl.where(is_chosen, strips, 0.0), 0)
            acc = bf16x3_dot(tl.load(ptrs + strip * WIDTH), chosen, acc)
    return acc


@triton.jit(do_not_specialize=["has_start", "frames", "heads", "chunk", "dropped", "boundaries"])
def vdn_scan(
    carry,
    alpha,
    added,  # each frame's write, or with `BACKWARD` the gradient of each boundary's state
    start,
    states,
    has_start,
    frames,
    heads,
    chunk,
    dropped,
    boundaries,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """Scans the states, or with `BACKWARD` their gradients.

    The rows of a state never mix, so a program owns `ROWS` rows of one head's scan from one side, in registers. It
    holds them transposed, which makes the symmetric carry the tall operand of the matmul. Shared memory holds the
    frames in flight. The frames are a chain, so the time that one SM takes to read a carry bounds it. The matmul takes
    two bf16 terms of each factor: with tf32, the errors beside a key that frames share would add up.
    """
    SIZE: tl.constexpr = DIM * DIM
    batch, head, side = unravel(tl.program_id(0) // (DIM // ROWS), heads, 2)
    keys = tl.arange(0, DIM)[:, None]
    rows = tl.program_id(0) % (DIM // ROWS) * ROWS + tl.arange(0, ROWS)[:, None]
    offsets = rows * DIM + tl.arange(0, DIM)[None, :]
    missing = missing_frames(side, frames, chunk, dropped)
    start += (batch.to(tl.int64) * heads + head) * SIZE
    state = tl.trans(tl.load(start + offsets, mask=has_start != 0, other=0.0))
    if BACKWARD:
        kept = states + state_index(batch, head, side, 0, heads, frames + 1) * SIZE
        added += state_index(batch, head, side, 0, heads, boundaries) * SIZE
        tl.store(kept + frames.to(tl.int64) * SIZE + offsets, tl.trans(state))
        for step in tl.range(frames, num_stages=STAGES):
            # Step back over one frame: state ← state · carry · diag(α).
            entry = frames - 1 - step
            index = frame_index(batch, mirrored(entry, side, frames), head, frames, heads)
            boundary = (entry + missing) // chunk
            is_boundary = (entry == 0) | ((boundary * chunk == entry + missing) & (boundary < boundaries))
            state = _apply_carry(state, carry + index * SIZE, WIDTH) * tl.load(alpha + index * DIM + keys)

            # Add a boundary's own gradient on reaching it, and keep every entry.
            state += tl.trans(tl.load(added + boundary.to(tl.int64) * SIZE + offsets, mask=is_boundary, other=0.0))
            tl.store(kept + entry.to(tl.int64) * SIZE + offsets, tl.trans(state))
    else:
        kept = states + state_index(batch, head, side, 0, heads, boundaries) * SIZE
        tl.store(kept + offsets, tl.trans(state))
        for position in tl.range((boundaries - 1) * chunk - missing, num_stages=STAGES):
            # Step over one frame: state ← state · diag(α) · carry + write.
            index = frame_index(batch, mirrored(position, side, frames), head, frames, heads)
            state = _apply_carry(state * tl.load(alpha + index * DIM + keys), carry + index * SIZE, WIDTH)
            state += tl.trans(tl.load(added + index * SIZE + offsets))

            # Keep the entry if a chunk begins there.
            boundary = (position + 1 + missing) // chunk
            if boundary * chunk == position + 1 + missing:
                tl.store(kept + boundary.to(tl.int64) * SIZE + offsets, tl.trans(state))


@triton.jit
def _sum_bridges(d_logs, batch, frame, head, keys, frames, heads, chunk, radius, dropped, DIM: tl.constexpr):
    """Sums `d_logs` over the bridges that cross a frame: side 0's of later frames, and side 1's of earlier ones."""
    acc = tl.zeros((SPAN, keys.shape[0]), tl.float32)
    for side in tl.static_range(2):
        end = frames - boundary_of(frame, 1 - side, frames, chunk, radius, dropped)[1]
        for first in range(mirrored(frame, side, frames), end, SPAN):
            positions = first + tl.arange(0, SPAN)[:, None]
            indices = frame_index(batch, mirrored(positions, side, frames), head, frames, heads)
            acc += tl.load(d_logs + (indices * 2 + side) * DIM + keys[None, :], mask=positions < end, other=0.0)
    return tl.sum(acc, 0)


@triton.jit(do_not_specialize=["is_bridged", *WINDOW])
def vdn_scan_gradients(
    states,
    d_states,
    d_logs,
    carry,
    alpha,
    d_carry,
    d_write,
    d_alpha,
    is_bridged,
    frames,
    heads,
    chunk,
    radius,
    dropped,
    slots,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The gradients of a frame's carry, write and α, from both scans' states before it and their gradients after it.

    A program owns `WIDTH` rows of `dT = Σ stateᵀ · d_state` for one frame and head, where `T = diag(α) · carry`. Shared
    memory holds `STEP` rows of the four matrices for each step in flight. Memory bandwidth bounds it.
    """
    SIZE: tl.constexpr = DIM * DIM
    batch, frame, head = unravel(tl.program_id(0) // (DIM // WIDTH), frames, heads)
    first_key = tl.program_id(0) % (DIM // WIDTH) * WIDTH
    keys = first_key + tl.arange(0, WIDTH)
    columns = tl.arange(0, DIM)[None, :]
    index = frame_index(batch, frame, head, frames, heads)
    left = state_index(batch, head, 0, frame, heads, slots) * SIZE
    right = state_index(batch, head, 1, frames - 1 - frame, heads, slots) * SIZE

    acc = tl.zeros((WIDTH, DIM), tl.float32)
    for first in tl.range(0, DIM, STEP, num_stages=STAGES):
        # The write's gradient is the sum of both sides' gradients after the frame. One program of the frame stores it.
        rows = (first + tl.arange(0, STEP)[:, None]) * DIM
        d_left = tl.load(d_states + (left + SIZE) + (rows + columns))
        d_right = tl.load(d_states + (right + SIZE) + (rows + columns))
        tl.store(d_write + index * SIZE + (rows + columns), d_left + d_right, mask=first_key == 0)

        # dT += stateᵀ · d_state, for each side.
        transposed = (first + tl.arange(0, STEP)[None, :]) * DIM + keys[:, None]
        acc = bf16x3_dot(tl.load(states + left + transposed), d_left, acc)
        acc = bf16x3_dot(tl.load(states + right + transposed), d_right, acc)

    # dT gives the carry's gradient, and the part of α's that comes through the scans.
    offsets = keys[:, None] * DIM + columns
    alphas = tl.load(alpha + index * DIM + keys)
    tl.store(d_carry + index * SIZE + offsets, acc * alphas[:, None])
    through_scans = tl.sum(acc * tl.load(carry + index * SIZE + offsets), 1)

    # The rest comes through the bridges. Each of their terms has this α as a factor, so dividing by it loses nothing.
    d_log = _sum_bridges(d_logs, batch, frame, head, keys, frames, heads, chunk, radius, dropped, DIM)
    through_bridges = tl.where((alphas < FLOOR) | (is_bridged == 0), 0.0, d_log / tl.maximum(alphas, FLOOR))
    tl.store(d_alpha + index * DIM + keys, through_scans + through_bridges)
