"""Patches of pixels, on which the kernels of `features.py` run VDN's 5×5 spatial and 5-tap temporal convolutions.

A program owns a patch of `ROWS` by `COLUMNS` pixels of one head, and slides over a run of frames. A thread owns one
channel of every pixel, so it holds 30 weights, and each value that it reads feeds up to 20 sums. A pixel is a `[DIM]`
tensor of its own, and a patch is a tuple of them, column after column.

Memory is read and written in tiles of `[8, DIM]`, 16 bytes a thread. `unpack_tile` and `pack_tile` turn tiles into
pixels and back, by way of shared memory.
"""

# Tuples grow here, as Triton has no lists.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import addresses

ROWS = tl.constexpr(4)  # with a halo of two on either side, a column fills a tile
TAPS = tl.constexpr(30)  # the 25 spatial taps come first, row after row, and then the 5 temporal ones


@triton.jit
def own_patch(heads, frames, height, width, run, COLUMNS: tl.constexpr):
    """Returns the place of this program's patch, its first frame, and the frame after its last.

    A place is the batch, the head, the patch's top and left, and the frame's height and width.
    """
    across = tl.cdiv(width, COLUMNS)
    down = tl.cdiv(height, ROWS)
    runs = tl.cdiv(frames, run)
    # Patches that overlap start together, and so meet in L2.
    patch = tl.program_id(0) % (across * down)
    rest = tl.program_id(0) // (across * down)
    first = rest // heads % runs * run
    place = rest // heads // runs, rest % heads, patch // across * ROWS, patch % across * COLUMNS, height, width
    return place, first, tl.minimum(first + run, frames)


@triton.jit
def load_taps(taps, head, DIM: tl.constexpr):
    """Loads one head's weights from fp32 `[heads, TAPS, DIM]`."""
    loaded = ()
    for tap in tl.static_range(TAPS):
        loaded += (tl.load(taps + head * (TAPS * DIM) + tap * DIM + tl.arange(0, DIM)),)
    return loaded


@triton.jit
def zero_pixels(COUNT: tl.constexpr, DIM: tl.constexpr):
    pixels = ()
    for _ in tl.static_range(COUNT):
        pixels += (tl.zeros((DIM,), tl.float32),)
    return pixels


@triton.jit
def _tile(x, place, frame, down, right, shift, DIM: tl.constexpr):
    """Returns the addresses of eight pixels, counted from the patch's corner, and which of them are inside the frame.

    `shift` moves them along their rows. It is added last, so that the tiles of a frame share the rest of the work.
    """
    batch, head, top, left, height, width = place
    row = top + down[:, None]
    column = left + right
    ptrs = addresses(x, batch, head, frame * height * width + (row * width + column), tl.arange(0, DIM)[None, :])
    ptrs = (ptrs.to(tl.pointer_type(tl.int8)) + shift * x[2].to(tl.int64)).to(ptrs.dtype)
    return ptrs, (row >= 0) & (row < height) & (column + shift >= 0) & (column + shift < width)


@triton.jit
def load_column(x, place, frame, is_wanted, column: tl.constexpr, DIM: tl.constexpr):
    """Loads a column of the patch and its halo, whose first column is 0. Pixels beyond the frame's edges are zeros."""
    ptrs, is_inside = _tile(x, place, frame, tl.arange(0, 8) - 2, 0, column - 2, DIM)
    return unpack_tile(tl.load(ptrs, mask=is_inside & is_wanted, other=0.0))


@triton.jit
def column_pair(x, place, frame, column: tl.constexpr, COLUMNS: tl.constexpr, DIM: tl.constexpr):
    """Returns the addresses and the mask of the tile that holds this column of the patch and the next."""
    pixel = tl.arange(0, 8)
    ptrs, is_inside = _tile(x, place, frame, pixel % ROWS, pixel[:, None] // ROWS, column, DIM)
    if column + 1 == COLUMNS:
        is_inside &= pixel[:, None] < ROWS
    return ptrs, is_inside


@triton.jit
def unpack_tile(tile):
    """Returns the eight pixels of a tile, in fp32."""
    even, odd = tl.split(tl.reshape(tl.trans(tile), (tile.shape[1], 2, 2, 2)))
    p04, p26 = tl.split(even)
    p15, p37 = tl.split(odd)
    p0, p4 = tl.split(p04)
    p1, p5 = tl.split(p15)
    p2, p6 = tl.split(p26)
    p3, p7 = tl.split(p37)
    narrow = p0, p1, p2, p3, p4, p5, p6, p7
    pixels = ()
    for i in tl.static_range(8):
        pixels += (narrow[i].to(tl.float32),)
    return pixels


@triton.jit
def pack_tile(patch, column: tl.constexpr):
    """Returns this column of the patch and the next as a tile. A last column with no next fills both halves."""
    i: tl.constexpr = column * ROWS
    j: tl.constexpr = i + ROWS if i + ROWS < len(patch) else i
    even = tl.join(tl.join(patch[i], patch[j]), tl.join(patch[i + 2], patch[j + 2]))
    odd = tl.join(tl.join(patch[i + 1], patch[j + 1]), tl.join(patch[i + 3], patch[j + 3]))
    return tl.trans(tl.reshape(tl.join(even, odd), (patch[0].shape[0], 8)))


@triton.jit
def add_spatial_taps(sums, pixels, taps, column: tl.constexpr):
    """Adds what a column from `load_column` contributes to each pixel of the patch `sums`."""
    added = ()
    for own in tl.static_range(len(sums) // ROWS):
        for row in tl.static_range(ROWS):
            acc = sums[own * ROWS + row]
            if column >= own and column < own + 5:
                for down in tl.static_range(5):
                    acc = tl.fma(pixels[row + down], taps[down * 5 + column - own], acc)
            added += (acc,)
    return added


@triton.jit
def add_temporal_taps(pending, patch, taps):
    """Gives the temporal taps one more frame. Returns the frame two before it, and four unfinished sums a pixel."""
    done = ()
    later = ()
    for i in tl.static_range(len(patch)):
        done += (tl.fma(patch[i], taps[29], pending[4 * i]),)
        for ahead in tl.static_range(1, 4):
            later += (tl.fma(patch[i], taps[29 - ahead], pending[4 * i + ahead]),)
        later += (patch[i] * taps[25],)
    return done, later
