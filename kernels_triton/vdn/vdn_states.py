"""Where the states of VDN's two scans are kept, and which of them a frame reads.

Side 0 scans from the first frame and side 1 from the last. Each is the other's mirror image, so a frame's *position*
counts from its side's own end, and *entry* n of a scan is its state after n frames. Kept states are fp32
`[batch, heads, 2, slots, DIM, DIM]`, whose first three axes make a *lane*. The forward keeps only the entries where a
chunk begins, *boundary* 0 being the start. The backward keeps every entry: it has more slots than there are frames.
"""

import triton
import triton.language as tl

WINDOW = ["frames", "heads", "chunk", "radius", "dropped", "slots"]


@triton.jit
def mirrored(frame, side, frames):
    """A frame's position, or the frame at a position."""
    return tl.where(side == 0, frame, frames - 1 - frame)


@triton.jit
def lead(side, frames, chunk, dropped):
    """How many frames a side's first chunk lacks."""
    return tl.where(side == 0, dropped, chunk - 1 - (frames + dropped - 1) % chunk)


@triton.jit
def source(frame, side, frames, chunk, radius, dropped):
    """The boundary that a frame reads on one side, and its entry."""
    lacking = lead(side, frames, chunk, dropped)
    boundary = tl.maximum((mirrored(frame, side, frames) + lacking) // chunk - radius, 0)
    return boundary, tl.maximum(boundary * chunk - lacking, 0)


@triton.jit
def cell_of(batch, frame, head, frames, heads):
    """The index into the first axes of a `[batch, frames, heads, …]` tensor."""
    return (batch.to(tl.int64) * frames + frame) * heads + head


@triton.jit
def slot_of(batch, head, side, slot, heads, slots):
    return ((batch.to(tl.int64) * heads + head) * 2 + side) * slots + slot


@triton.jit
def sources(states, decays, batch, frame, head, frames, heads, chunk, radius, dropped, slots, DIM: tl.constexpr):
    """The addresses of the two states that a frame reads, and of their decays, which are `[2, DIM]`."""
    left, left_entry = source(frame, 0, frames, chunk, radius, dropped)
    right, right_entry = source(frame, 1, frames, chunk, radius, dropped)
    left = slot_of(batch, head, 0, tl.where(slots > frames, left_entry, left), heads, slots)
    right = slot_of(batch, head, 1, tl.where(slots > frames, right_entry, right), heads, slots)
    own_decays = decays + cell_of(batch, frame, head, frames, heads) * (2 * DIM)
    return states + left * (DIM * DIM), states + right * (DIM * DIM), own_decays


@triton.jit
def gathered(origin, first, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """`WIDTH` key channels of a frame's state G. `origin` comes from `sources`."""
    left, right, decays = origin
    keys = first + tl.arange(0, WIDTH)[None, :]
    within = tl.arange(0, DIM)[:, None] * DIM + keys
    return tl.load(left + within) * tl.load(decays + keys) + tl.load(right + within) * tl.load(decays + DIM + keys)
