"""The gradients of x and of the taps, from `dy`, the gradient after both convolutions.

A program owns a patch of x in one head over a run of frames, as `vdn_conv.py` describes. Shared memory holds the next
frames of x, and of `dy` with its margin. Issue slots bound it: an element takes 65 multiplications.

The convolutions commute, so the backward takes the temporal one to have come first. One read of `dy` then serves both
the transposed spatial taps and their gradient, and nothing of the forward pass is computed again.
"""

# Tuples grow here, as Triton has no lists.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from tileway.kernels_triton.vdn.vdn_conv import (
    ROWS,
    SIZES,
    TAPS,
    apart,
    load_column,
    load_taps,
    own_patch,
    pair,
    rolled,
    spread,
    together,
    zeros,
)


@triton.jit(do_not_specialize=SIZES)
def vdn_conv_backward(
    dy, x, taps, dx, d_taps, heads, frames, height, width, run,
    DIM: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """`d_taps` is `[programs, TAPS, DIM]`. Each program writes the terms in which its own part of x is a factor."""
    PIXELS: tl.constexpr = ROWS * COLUMNS
    place, first, end = own_patch(heads, frames, height, width, run, COLUMNS)
    weights = _reversed(load_taps(taps, place[1], DIM))
    pending, earlier = zeros(4 * PIXELS, DIM), zeros(4 * PIXELS, DIM)
    d_spatial, d_temporal = zeros(25, DIM), zeros(5, DIM)
    for frame in tl.range(first - 2, end + 2, num_stages=STAGES):
        inputs = earlier  # x from two frames before this one to two after
        for column in tl.static_range(0, COLUMNS, 2):
            at, is_inside = pair(x, place, frame + 2, column, COLUMNS, DIM)
            inputs += apart(tl.load(at, mask=is_inside & (frame + 2 < end), other=0.0))
        mixed = _mixed(inputs, weights, PIXELS)
        sums = zeros(PIXELS, DIM)
        for column in tl.static_range(COLUMNS + 4):
            pixels = load_column(dy, place, frame, (frame >= 0) & (frame < frames), column, DIM)
            sums = spread(sums, pixels, weights, column)
            d_spatial = _add_spatial(d_spatial, pixels, mixed, column)
        d_temporal = _add_temporal(d_temporal, sums, inputs)
        done, pending = rolled(pending, sums, weights)
        for column in tl.static_range(0, COLUMNS, 2):
            at, is_inside = pair(dx, place, frame - 2, column, COLUMNS, DIM)
            tl.store(at, together(done, column), mask=is_inside & (frame - 2 >= first))
        # Triton does not prefetch in a loop that hands a value on untouched. The sum takes the place of a move.
        earlier = ()
        for i in tl.static_range(PIXELS, 5 * PIXELS):
            earlier += (inputs[i] + 0.0 if i < 4 * PIXELS else inputs[i],)
    totals = _reversed(d_spatial + d_temporal)
    for tap in tl.static_range(TAPS):
        tl.store(d_taps + tl.program_id(0).to(tl.int64) * (TAPS * DIM) + tap * DIM + tl.arange(0, DIM), totals[tap])


@triton.jit
def _reversed(taps):
    """The taps of the transposed convolutions."""
    turned = ()
    for tap in tl.static_range(TAPS):
        turned += (taps[24 - tap if tap < 25 else 54 - tap],)
    return turned


@triton.jit
def _mixed(inputs, taps, PIXELS: tl.constexpr):
    """The temporal convolution of five frames of a patch, with taps that come reversed."""
    mixed = ()
    for i in tl.static_range(PIXELS):
        total = inputs[i] * taps[29]
        for frame in tl.static_range(1, 5):
            total = tl.fma(inputs[frame * PIXELS + i], taps[29 - frame], total)
        mixed += (total,)
    return mixed


@triton.jit
def _add_spatial(totals, pixels, mixed, column: tl.constexpr):
    """`spread`, with the roles of the taps and the patch exchanged."""
    added = ()
    for tap in tl.static_range(25):
        total = totals[tap]
        if column >= tap % 5 and column - tap % 5 < len(mixed) // ROWS:
            for row in tl.static_range(ROWS):
                total = tl.fma(pixels[row + tap // 5], mixed[(column - tap % 5) * ROWS + row], total)
        added += (total,)
    return added


@triton.jit
def _add_temporal(totals, sums, inputs):
    added = ()
    for tap in tl.static_range(5):
        total = totals[tap]
        for i in tl.static_range(len(sums)):
            total = tl.fma(sums[i], inputs[(4 - tap) * len(sums) + i], total)
        added += (total,)
    return added
