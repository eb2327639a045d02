"""Both scans of VDN's states over the frames, or with `BACKWARD` those of the states' gradients.

The rows of a state never mix, so a program owns `ROWS` rows of one lane (see `vdn_states.py`), in registers. It holds
them transposed, which makes the symmetric carry the tall operand of the matmul. Shared memory holds the frames in
flight. The frames are a chain, so the time that one processor takes to read a carry bounds it. The matmul takes two
bf16 terms of each factor: with tf32, the errors beside a key that frames share would add up.

Forward, `state ← state · diag(α) · carry + added[frame]`, and it keeps an entry if a chunk begins there. Backward,
`state ← state · carry · diag(α)`, plus `added[lane, boundary]` on reaching a boundary, and it keeps every entry.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.vdn.vdn_states import cell_of, lead, mirrored, slot_of
from tileway.kernels_triton.vdn.vdn_terms import add_bf16_product


@triton.jit
def _carried(state, carry, WIDTH: tl.constexpr):
    """A carry that shared memory cannot hold is taken `WIDTH` columns at a time."""
    DIM: tl.constexpr = state.shape[0]
    at = carry + tl.arange(0, DIM)[:, None] * DIM + tl.arange(0, WIDTH)[None, :]
    total = tl.zeros_like(state)
    if WIDTH == DIM:
        total = add_bf16_product(total, tl.load(at), state)
    else:
        strips = tl.reshape(state, (DIM // WIDTH, WIDTH, state.shape[1]))
        for strip in range(DIM // WIDTH):
            is_chosen = tl.arange(0, DIM // WIDTH)[:, None, None] == strip
            chosen = tl.sum(tl.where(is_chosen, strips, 0.0), 0)
            total = add_bf16_product(total, tl.load(at + strip * WIDTH), chosen)
    return total


@triton.jit(do_not_specialize=["has_start", "frames", "heads", "chunk", "dropped", "boundaries"])
def vdn_scan(
    carry, alpha, added, start, states, has_start, frames, heads, chunk, dropped, boundaries,
    DIM: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr, STAGES: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    SIZE: tl.constexpr = DIM * DIM
    batch, head, side = unravel(tl.program_id(0) // (DIM // ROWS), heads, 2)
    keys = tl.arange(0, DIM)[:, None]
    own = (tl.program_id(0) % (DIM // ROWS) * ROWS + tl.arange(0, ROWS)[:, None]) * DIM + tl.arange(0, DIM)[None, :]
    lacking = lead(side, frames, chunk, dropped)
    start += (batch.to(tl.int64) * heads + head) * SIZE
    state = tl.trans(tl.load(start + own, mask=has_start != 0, other=0.0))
    if BACKWARD:
        kept = states + slot_of(batch, head, side, 0, heads, frames + 1) * SIZE
        added += slot_of(batch, head, side, 0, heads, boundaries) * SIZE
        tl.store(kept + frames.to(tl.int64) * SIZE + own, tl.trans(state))
        for step in tl.range(frames, num_stages=STAGES):
            entry = frames - 1 - step
            cell = cell_of(batch, mirrored(entry, side, frames), head, frames, heads)
            boundary = (entry + lacking) // chunk
            is_read = (entry == 0) | ((boundary * chunk == entry + lacking) & (boundary < boundaries))
            state = _carried(state, carry + cell * SIZE, WIDTH) * tl.load(alpha + cell * DIM + keys)
            state += tl.trans(tl.load(added + boundary.to(tl.int64) * SIZE + own, mask=is_read, other=0.0))
            tl.store(kept + entry.to(tl.int64) * SIZE + own, tl.trans(state))
    else:
        kept = states + slot_of(batch, head, side, 0, heads, boundaries) * SIZE
        tl.store(kept + own, tl.trans(state))
        for position in tl.range((boundaries - 1) * chunk - lacking, num_stages=STAGES):
            cell = cell_of(batch, mirrored(position, side, frames), head, frames, heads)
            state = _carried(state * tl.load(alpha + cell * DIM + keys), carry + cell * SIZE, WIDTH)
            state += tl.trans(tl.load(added + cell * SIZE + own))
            boundary = (position + 1 + lacking) // chunk
            if boundary * chunk == position + 1 + lacking:
                tl.store(kept + boundary.to(tl.int64) * SIZE + own, tl.trans(state))
