"""Tiles of tokens as the kernels see them.

`members` lists each tile's tokens, then -1, and only the first `sizes[tile]` of them exist. Attention handles a tile
in `1 << split` *parts* of 64 slots, so that its volume is not compiled in.
"""

import triton
import triton.language as tl

PART = tl.constexpr(64)


@triton.jit
def volume_of(split):
    return (1 << split) * PART


@triton.jit
def is_out_of_range(size, volume):
    return (size < 0) | (size > volume)


@triton.jit
def part_size(size, part, split):
    """Counts the tokens of a part. A size out of range counts as full, so that its NaN reaches every gradient."""
    rest = size - (part - (part >> split << split)) * PART
    return tl.where(is_out_of_range(size, volume_of(split)), PART, tl.minimum(tl.maximum(rest, 0), PART))


@triton.jit
def part_tokens(members, sizes, part, split):
    """Returns a part's tokens, the same with -1 for those that do not exist, and how many exist."""
    slots = tl.arange(0, PART)
    tokens = tl.load(members + part * PART + slots)
    count = part_size(tl.load(sizes + (part >> split)), part, split)
    return tokens, tl.where(slots < count, tokens, -1), count


@triton.jit
def divide_by_size(x, sizes, tile, volume):
    """Divides `x` by the size of a tile. A size out of range gives NaN."""
    size = tl.load(sizes + tile)
    return x / tl.where(is_out_of_range(size, volume), float("nan"), tl.maximum(size, 1).to(tl.float32))


@triton.jit
def unravel(index, middles, inners):
    """Returns `index` as (outer, middle, inner) coordinates."""
    return index // inners // middles, index // inners % middles, index % inners


@triton.jit
def own_columns(tiles, heads, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """This program's batch, tile, head and `[1, WIDTH]` columns. Neighbouring programs touch neighbouring memory."""
    STRIPS: tl.constexpr = (DIM + WIDTH - 1) // WIDTH
    batch, tile, head = unravel(tl.program_id(0) // STRIPS, tiles, heads)
    return batch, tile, head, tl.program_id(0) % STRIPS * WIDTH + tl.arange(0, WIDTH)[None, :]
