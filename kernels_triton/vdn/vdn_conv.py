"""What the kernels of VDN's convolutions share.

A program owns a patch of `ROWS` by `COLUMNS` pixels of one head, and rolls over a run of frames. A thread owns one
channel of every pixel, so it holds 30 weights, and each value that it reads feeds up to 20 sums. A pixel is a `[DIM]`
tensor of its own, and a patch is a tuple of them, column after column.

Memory is read and written in tiles of `[8, DIM]`, 16 bytes a thread. `apart` and `together` turn tiles into pixels and
back, by way of shared memory.
"""

# Tuples grow here, as Triton has no lists.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import addresses

ROWS = tl.constexpr(4)  # with two more on either side, a column fills a tile
TAPS = tl.constexpr(30)  # 25 spatial ones by rows, then 5 temporal ones
SIZES = ["heads", "frames", "height", "width", "run"]  # run-time values that Triton must not compile in


@triton.jit
def own_patch(heads, frames, height, width, run, COLUMNS: tl.constexpr):
    """The sample, head and corner of this program's patch, and its first frame and the one after its last."""
    across, down, runs = tl.cdiv(width, COLUMNS), tl.cdiv(height, ROWS), tl.cdiv(frames, run)
    # Patches that overlap start together, and so meet in L2.
    patch, rest = tl.program_id(0) % (across * down), tl.program_id(0) // (across * down)
    first = rest // heads % runs * run
    place = rest // heads // runs, rest % heads, patch // across * ROWS, patch % across * COLUMNS, height, width
    return place, first, tl.minimum(first + run, frames)


@triton.jit
def load_taps(taps, head, DIM: tl.constexpr):
    """From fp32 `[heads, TAPS, DIM]`."""
    loaded = ()
    for tap in tl.static_range(TAPS):
        loaded += (tl.load(taps + head * (TAPS * DIM) + tap * DIM + tl.arange(0, DIM)),)
    return loaded


@triton.jit
def zeros(COUNT: tl.constexpr, DIM: tl.constexpr):
    pixels = ()
    for _ in tl.static_range(COUNT):
        pixels += (tl.zeros((DIM,), tl.float32),)
    return pixels


@triton.jit
def _tile(x, place, frame, down, right, shift, DIM: tl.constexpr):
    """The addresses of eight pixels, counted from the patch's corner, and which of them are inside the frame.

    `shift` moves them along their rows. It is added last, so that the tiles of a frame share the rest of the work.
    """
    batch, head, top, left, height, width = place
    row, column = top + down[:, None], left + right
    at = addresses(x, batch, head, frame * height * width + (row * width + column), tl.arange(0, DIM)[None, :])
    at = (at.to(tl.pointer_type(tl.int8)) + shift * x[2].to(tl.int64)).to(at.dtype)
    return at, (row >= 0) & (row < height) & (column + shift >= 0) & (column + shift < width)


@triton.jit
def load_column(x, place, frame, is_wanted, column: tl.constexpr, DIM: tl.constexpr):
    """A column of the patch with the margin that the taps reach, whose first column is 0. Zeros beyond the edges."""
    at, is_inside = _tile(x, place, frame, tl.arange(0, 8) - 2, 0, column - 2, DIM)
    return apart(tl.load(at, mask=is_inside & is_wanted, other=0.0))


@triton.jit
def pair(x, place, frame, column: tl.constexpr, COLUMNS: tl.constexpr, DIM: tl.constexpr):
    """The addresses and the mask of the tile that holds this column of the patch and the next."""
    pixel = tl.arange(0, 8)
    at, is_inside = _tile(x, place, frame, pixel % ROWS, pixel[:, None] // ROWS, column, DIM)
    if column + 1 == COLUMNS:
        is_inside &= pixel[:, None] < ROWS
    return at, is_inside


@triton.jit
def apart(tile):
    """The eight rows of a tile, in fp32."""
    even, odd = tl.split(tl.reshape(tl.trans(tile), (tile.shape[1], 2, 2, 2)))
    p04, p26 = tl.split(even)
    p15, p37 = tl.split(odd)
    p0, p4 = tl.split(p04)
    p1, p5 = tl.split(p15)
    p2, p6 = tl.split(p26)
    p3, p7 = tl.split(p37)
    narrow, pixels = (p0, p1, p2, p3, p4, p5, p6, p7), ()
    for i in tl.static_range(8):
        pixels += (narrow[i].to(tl.float32),)
    return pixels


@triton.jit
def together(p, column: tl.constexpr):
    """This column of the patch `p` and the next, as a tile. A last column with no next fills both halves."""
    i: tl.constexpr = column * ROWS
    j: tl.constexpr = i + ROWS if i + ROWS < len(p) else i
    even = tl.join(tl.join(p[i], p[j]), tl.join(p[i + 2], p[j + 2]))
    odd = tl.join(tl.join(p[i + 1], p[j + 1]), tl.join(p[i + 3], p[j + 3]))
    return tl.trans(tl.reshape(tl.join(even, odd), (p[0].shape[0], 8)))


@triton.jit
def spread(sums, pixels, taps, column: tl.constexpr):
    """Adds what a column from `load_column` gives to each pixel of the patch `sums`."""
    added = ()
    for own in tl.static_range(len(sums) // ROWS):
        for row in tl.static_range(ROWS):
            total = sums[own * ROWS + row]
            if column >= own and column < own + 5:
                for down in tl.static_range(5):
                    total = tl.fma(pixels[row + down], taps[down * 5 + column - own], total)
            added += (total,)
    return added


@triton.jit
def rolled(pending, middle, taps):
    """Gives the temporal taps one more frame. Returns the frame two before it, and four unfinished sums a pixel."""
    done, later = (), ()
    for i in tl.static_range(len(middle)):
        done += (tl.fma(middle[i], taps[29], pending[4 * i]),)
        for ahead in tl.static_range(1, 4):
            later += (tl.fma(middle[i], taps[29 - ahead], pending[4 * i + ahead]),)
        later += (middle[i] * taps[25],)
    return done, later
