"""Where the states of VDN's two scans are kept, how a frame gathers its state G from them, and the backward of that.

Side 0 scans from the first frame and side 1 from the last. Each is the other's mirror image, so a frame's *position*
counts from its side's own end, and *entry* n of a scan is its state after n frames. Kept states are fp32
`[batch, heads, 2, slots, DIM, DIM]`. The forward keeps only the entries where a chunk begins, *boundary* 0 being the
start. The backward keeps every entry: it has more slots than there are frames.

A frame reads one boundary on each side. The frames from there up to itself are its *bridge*, and the product of their α
is that side's decay. G is the sum of the two decayed states.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.vdn.rowwise import clamp_to_floor

WINDOW = ["frames", "heads", "chunk", "radius", "dropped", "slots"]  # Triton must not specialise on these arguments


@triton.jit
def mirrored(frame, side, frames):
    """Returns a frame's position, or the frame at a position."""
    return tl.where(side == 0, frame, frames - 1 - frame)


@triton.jit
def missing_frames(side, frames, chunk, dropped):
    """Returns how many frames a side's first chunk lacks."""
    return tl.where(side == 0, dropped, chunk - 1 - (frames + dropped - 1) % chunk)


@triton.jit
def boundary_of(frame, side, frames, chunk, radius, dropped):
    """Returns the boundary that a frame reads on one side, and its entry."""
    missing = missing_frames(side, frames, chunk, dropped)
    boundary = tl.maximum((mirrored(frame, side, frames) + missing) // chunk - radius, 0)
    return boundary, tl.maximum(boundary * chunk - missing, 0)


@triton.jit
def frame_index(batch, frame, head, frames, heads):
    """Returns the index into the first three axes of a `[batch, frames, heads, …]` tensor."""
    return (batch.to(tl.int64) * frames + frame) * heads + head


@triton.jit
def state_index(batch, head, side, slot, heads, slots):
    """Returns the index into the first four axes of the kept states."""
    return ((batch.to(tl.int64) * heads + head) * 2 + side) * slots + slot


@triton.jit
def state_sources(states, decays, batch, frame, head, frames, heads, chunk, radius, dropped, slots, DIM: tl.constexpr):
    """Returns the addresses of the two states that a frame reads, and of their decays, which are `[2, DIM]`."""
    left, left_entry = boundary_of(frame, 0, frames, chunk, radius, dropped)
    right, right_entry = boundary_of(frame, 1, frames, chunk, radius, dropped)
    left = state_index(batch, head, 0, tl.where(slots > frames, left_entry, left), heads, slots)
    right = state_index(batch, head, 1, tl.where(slots > frames, right_entry, right), heads, slots)
    own_decays = decays + frame_index(batch, frame, head, frames, heads) * (2 * DIM)
    return states + left * (DIM * DIM), states + right * (DIM * DIM), own_decays


@triton.jit
def gather_state(sources, first, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Returns `WIDTH` key channels of a frame's G. `sources` comes from `state_sources`."""
    left, right, decays = sources
    keys = first + tl.arange(0, WIDTH)[None, :]
    offsets = tl.arange(0, DIM)[:, None] * DIM + keys
    return tl.load(left + offsets) * tl.load(decays + keys) + tl.load(right + offsets) * tl.load(decays + DIM + keys)


@triton.jit(do_not_specialize=[*WINDOW, "is_bridged"])
def vdn_states_decay(alpha, decays, is_bridged, frames, heads, chunk, radius, dropped, DIM: tl.constexpr):
    """Fills `decays`, which is `[batch, frames, heads, 2, DIM]`.

    A program owns one bridge, and needs no shared memory. The launch itself is most of its time.
    """
    batch, frame, head = unravel(tl.program_id(0) // 2, frames, heads)
    side = tl.program_id(0) % 2
    keys = tl.arange(0, DIM)
    entry = boundary_of(frame, side, frames, chunk, radius, dropped)[1]
    decay = tl.full((DIM,), 1.0, tl.float32)
    for position in range(entry, (mirrored(frame, side, frames) + 1) * is_bridged):
        index = frame_index(batch, mirrored(position, side, frames), head, frames, heads)
        decay *= clamp_to_floor(tl.load(alpha + index * DIM + keys))
    tl.store(decays + tl.program_id(0).to(tl.int64) * DIM + keys, decay)


@triton.jit(do_not_specialize=["boundaries", *WINDOW])
def vdn_states_backward(
    d_gathered,  # each frame's dG
    states,
    decays,
    d_boundaries,  # takes the gradients of the boundaries' states
    d_logs,  # takes the gradients of the logarithms of `decays`
    boundaries,
    frames,
    heads,
    chunk,
    radius,
    dropped,
    slots,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
):
    """The backward of `gather_state`.

    A program owns `WIDTH` key channels of one boundary, and walks the frames that read it. Shared memory serves only
    the sums over rows. Memory bandwidth bounds it: a head's two sides are neighbours, so the second finds dG in L2.
    """
    # Load this program's channels of the boundary's state.
    matrix = tl.program_id(0) // (DIM // WIDTH)
    batch, head, side = unravel(matrix // boundaries, heads, 2)
    boundary = matrix % boundaries
    keys = tl.program_id(0) % (DIM // WIDTH) * WIDTH + tl.arange(0, WIDTH)[None, :]
    offsets = tl.arange(0, DIM)[:, None] * DIM + keys
    entry = boundary * chunk - missing_frames(side, frames, chunk, dropped)
    state = tl.load(states + state_index(batch, head, side, tl.maximum(entry, 0), heads, slots) * (DIM * DIM) + offsets)

    # The chunk `radius` further on reads this boundary. Every chunk before that one reads boundary 0 too.
    acc = tl.zeros((DIM, WIDTH), tl.float32)
    first = entry + radius * chunk
    for position in range(tl.where(boundary == 0, 0, first), tl.minimum(first + chunk, frames)):
        index = frame_index(batch, mirrored(position, side, frames), head, frames, heads)
        bridge = (index * 2 + side) * DIM + keys
        d_state = tl.load(d_gathered + index * (DIM * DIM) + offsets)
        decay = tl.load(decays + bridge)
        acc += d_state * decay
        tl.store(d_logs + bridge, tl.sum(d_state * state, 0, keep_dims=True) * decay)
    tl.store(d_boundaries + matrix.to(tl.int64) * (DIM * DIM) + offsets, acc)
