"""From a tile's mask bits to the plain list of the tokens that it meets.

The attention kernels are persistent. Each program draws parts of tiles from a queue, and for each writes such a list
into scratch memory of its own. Its main loop is then dense attention over the list: ragged tiles, sizes and volumes
have gone, no padding is loaded or multiplied, and only the last step needs a mask. A list that outgrows the scratch
memory is taken in rounds.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.tiles import PART, is_out_of_range, part_size, volume_of

ROUND = tl.constexpr(256)  # parts in a list
WORDS_PER_PART = tl.constexpr(PART.value + 2)  # of scratch memory: the tokens, the part's number and its span
SCANNED = tl.constexpr(512)  # parts whose bits are tested at a time
COPIED = tl.constexpr(32)  # parts whose tokens are copied at a time
RANK = tl.constexpr(1 << 20)  # one running sum counts parts in units of this, and tokens below it

# The arguments that all attention kernels share, and that must not cause a compilation.
COUNTS = ("items", "heads", "q_tokens", "q_tiles", "k_tiles", "split", "mask_batches", "mask_heads")


@triton.jit
def draw(queue):
    """The next item of work. Its result does not depend on which program draws it."""
    return tl.atomic_add(queue, 1, sem="relaxed")


@triton.jit
def mask_start(batch, head, mask_batches, mask_heads, q_tiles, k_tiles):
    """The first word of a head's bit rows."""
    return ((batch % mask_batches) * mask_heads + head % mask_heads).to(tl.int64) * q_tiles * tl.cdiv(k_tiles, 32)


@triton.jit
def walk(
    add: tl.constexpr, sums, operands, is_present, scratch, bits, start, own, members, sizes, tiles, k_tiles, split,
    STEP: tl.constexpr, OF_QUERIES: tl.constexpr,
):  # fmt: skip
    """Run `sums = add(sums, operands, tokens, PADDED)` on each step of the tokens that tile `own` meets.

    These are keys by its mask row, or queries by its column. Also returns whether a chosen tile's size is out of range.
    """
    parts = tiles << split
    listed = scratch + tl.program_id(0) * (tl.minimum(parts, ROUND) * WORDS_PER_PART)
    cursor = tl.where(is_present, 0, parts)
    faults = 0
    while cursor < parts:
        count, cursor, found = _list(
            listed, cursor, bits, start, own, members, sizes, parts, k_tiles, split, OF_QUERIES
        )
        faults |= found
        for step in range(count // STEP):
            sums = add(sums, operands, tl.load(listed + step * STEP + tl.arange(0, STEP)), False)
        if count % STEP != 0:
            at = count // STEP * STEP + tl.arange(0, STEP)
            sums = add(sums, operands, tl.load(listed + at, mask=at < count, other=-1), True)
    return sums, faults != 0


@triton.jit
def _list(listed, cursor, bits, start, own, members, sizes, parts, k_tiles, split, OF_QUERIES: tl.constexpr):
    """List one round, from part `cursor` on. Returns its number of tokens, the next cursor, and its faults."""
    room = tl.minimum(parts, ROUND)
    numbers = listed + room * PART
    spans = numbers + room
    filled = 0
    faults = 0
    while (cursor < parts) & (filled < room * RANK):
        part = cursor + tl.arange(0, SCANNED)
        tile = part >> split
        chosen = part < parts
        size = tl.load(sizes + tile, mask=chosen, other=0)
        if bits is not None:
            if OF_QUERIES:
                row, column = tile, own
            else:
                row, column = own, tile
            at = bits + start + row.to(tl.int64) * tl.cdiv(k_tiles, 32) + (column >> 5)
            chosen = (tl.load(at, mask=chosen, other=0) >> (column & 31)) & 1 != 0
        count = tl.where(chosen, part_size(size, part, split), 0)
        weight = tl.where(count > 0, RANK + count, 0)
        before = filled + tl.cumsum(weight, 0) - weight
        fits = before < room * RANK
        tl.store(numbers + before // RANK, part, mask=fits & (count > 0))
        tl.store(spans + before // RANK, before % RANK * (2 * PART) + count, mask=fits & (count > 0))
        filled += tl.sum(tl.where(fits, weight, 0))
        cursor += tl.sum(fits.to(tl.int32))
        faults |= tl.max((chosen & is_out_of_range(size, volume_of(split))).to(tl.int32))
    tl.debug_barrier()

    slots = tl.arange(0, PART)[None, :]
    for first in range(0, filled // RANK, COPIED):
        rank = first + tl.arange(0, COPIED)[:, None]
        number = tl.load(numbers + rank, mask=rank < filled // RANK, other=0)
        span = tl.load(spans + rank, mask=rank < filled // RANK, other=0)
        tokens = tl.load(members + number * PART + slots)
        tl.store(listed + span // (2 * PART) + slots, tokens, mask=slots < span % (2 * PART))
    tl.debug_barrier()
    return filled % RANK, cursor, faults
