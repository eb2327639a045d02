"""Turns a tile's mask bits into the plain list of the tokens that it meets, and runs a main loop over that list.

The attention kernels are persistent. A work tile is one part of a tile, in one head. Each program draws work tiles from
a queue, and for each writes such a list into scratch memory of its own. Its main loop is then dense attention over the
list: ragged tiles, sizes and volumes have gone, no padding is loaded or multiplied, and only the last step needs a
mask. A list that outgrows the scratch memory is taken in rounds. Under a key mask, the list holds the visible keys
alone, so a hidden key is never loaded.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.tiles import PART, is_out_of_range, part_size, volume_of

ROUND = tl.constexpr(256)  # the most parts in one round's list
WORDS_PER_PART = tl.constexpr(PART.value + 2)  # scratch memory holds a part's tokens, its index and its span
SCANNED = tl.constexpr(512)  # how many parts have their bits tested at a time
COPIED = tl.constexpr(32)  # how many parts have their tokens copied at a time
SIFTED = tl.constexpr(1024)  # how many keys have their entries of a key mask tested at a time
RANK = tl.constexpr(1 << 20)  # one prefix sum counts parts in units of this, and tokens below it

# All three attention kernels take these arguments, whose values must not cause a compilation.
COUNTS = ("work_tiles", "heads", "q_tokens", "q_tiles", "k_tiles", "split", "mask_batches", "mask_heads")


@triton.jit
def next_work_tile(queue):
    """A work tile's result does not depend on which program draws it."""
    return tl.atomic_add(queue, 1, sem="relaxed")


@triton.jit
def mask_offset(batch, head, mask_batches, mask_heads, q_tiles, k_tiles):
    """Returns the index of the first word of a head's bit rows."""
    return ((batch % mask_batches) * mask_heads + head % mask_heads).to(tl.int64) * q_tiles * tl.cdiv(k_tiles, 32)


@triton.jit
def main_loop(
    step_fn: tl.constexpr,
    state,
    operands,
    has_tokens,  # false if the work tile is empty, which skips the loop
    scratch,
    bits,  # the mask, or None if every tile meets every other
    line,  # the work tile's row or column of the mask: (mask_offset, its own tile, k_tiles)
    others,  # the tiles of the other side: (members, sizes, how many, split)
    STEP: tl.constexpr,
    BY_COLUMN: tl.constexpr,  # whether the list holds queries, by the mask's column, and not keys, by its row
    key_mask=None,  # bool, and only without `bits`: it then says alone which tokens are listed
    key_row=None,  # the work tile's row of `key_mask`: (its offset, its stride, its length)
):
    """Runs `state = step_fn(state, operands, tokens, MASKED)` on each step of the tokens that a work tile meets.

    Returns the last state, and whether the size of a chosen tile is out of range.
    """
    members, sizes, tiles, split = others
    parts = tiles << split
    listed = scratch + tl.program_id(0) * (tl.minimum(parts, ROUND) * WORDS_PER_PART)
    cursor = tl.where(has_tokens, 0, parts)
    faults = 0
    while cursor < parts:
        # Write this round's list.
        if key_mask is None:
            count, cursor, new_faults = _write_list(listed, cursor, bits, line, members, sizes, parts, split, BY_COLUMN)
            faults |= new_faults
        else:
            count = _write_visible(listed, cursor * PART, key_mask, key_row)
            cursor += ROUND

        # Run the whole steps with no mask, and then the rest with one.
        for step in range(count // STEP):
            state = step_fn(state, operands, tl.load(listed + step * STEP + tl.arange(0, STEP)), False)
        if count % STEP != 0:
            rest = count // STEP * STEP + tl.arange(0, STEP)
            state = step_fn(state, operands, tl.load(listed + rest, mask=rest < count, other=-1), True)
    return state, faults != 0


@triton.jit
def _write_visible(listed, first, key_mask, key_row):
    """Lists the visible keys among the `ROUND * PART` from key `first` on, and returns their number."""
    offset, stride, length = key_row
    end = tl.minimum(first + ROUND * PART, length)
    count = 0
    tl.debug_barrier()  # Other warps may still be reading the list before this one.
    for start in range(first, end, SIFTED):
        # A prefix sum gives each visible key its place in the list.
        tokens = start + tl.arange(0, SIFTED)
        is_visible = tl.load(key_mask + offset + tokens.to(tl.int64) * stride, mask=tokens < end, other=0) != 0
        ones = is_visible.to(tl.int32)
        tl.store(listed + count + tl.cumsum(ones, 0) - 1, tokens, mask=is_visible)
        count += tl.sum(ones)
    tl.debug_barrier()
    return count


@triton.jit
def _write_list(listed, cursor, bits, line, members, sizes, parts, split, BY_COLUMN: tl.constexpr):
    """Lists one round, from part `cursor` on. Returns its number of tokens, the next cursor, and its faults."""
    offset, own_tile, k_tiles = line
    room = tl.minimum(parts, ROUND)
    indices = listed + room * PART
    spans = indices + room  # a span packs where a part's tokens start in the list, and how many they are
    filled = 0
    faults = 0
    while (cursor < parts) & (filled < room * RANK):
        # Test the mask bits of the next parts.
        part = cursor + tl.arange(0, SCANNED)
        tile = part >> split
        chosen = part < parts
        size = tl.load(sizes + tile, mask=chosen, other=0)
        if bits is not None:
            if BY_COLUMN:
                row, column = tile, own_tile
            else:
                row, column = own_tile, tile
            words = bits + offset + row.to(tl.int64) * tl.cdiv(k_tiles, 32) + (column >> 5)
            chosen = (tl.load(words, mask=chosen, other=0) >> (column & 31)) & 1 != 0

        # A prefix sum gives each chosen part its rank and its place in the list. Record the parts that fit.
        count = tl.where(chosen, part_size(size, part, split), 0)
        packed = tl.where(count > 0, RANK + count, 0)
        before = filled + tl.cumsum(packed, 0) - packed
        fits = before < room * RANK
        tl.store(indices + before // RANK, part, mask=fits & (count > 0))
        tl.store(spans + before // RANK, before % RANK * (2 * PART) + count, mask=fits & (count > 0))
        filled += tl.sum(tl.where(fits, packed, 0))
        cursor += tl.sum(fits.to(tl.int32))
        faults |= tl.max((chosen & is_out_of_range(size, volume_of(split))).to(tl.int32))
    tl.debug_barrier()

    # Copy the tokens of the recorded parts into their places.
    slots = tl.arange(0, PART)[None, :]
    for first in range(0, filled // RANK, COPIED):
        rank = first + tl.arange(0, COPIED)[:, None]
        index = tl.load(indices + rank, mask=rank < filled // RANK, other=0)
        span = tl.load(spans + rank, mask=rank < filled // RANK, other=0)
        tokens = tl.load(members + index * PART + slots)
        tl.store(listed + span // (2 * PART) + slots, tokens, mask=slots < span % (2 * PART))
    tl.debug_barrier()
    return filled % RANK, cursor, faults
