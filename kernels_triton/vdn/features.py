"""The features of k and v: the convolutions, if there are any, then SiLU and an optional L2 norm. Forward and backward.

With convolutions the backward is two launches: `vdn_features` again, which takes the gradient back through the
activation, and then `vdn_conv_backward`. `patches.py` says what their programs own.
"""

# Tuples grow here, as Triton has no lists.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import load_rows, store_rows
from tileway.kernels_triton.vdn.patches import (
    ROWS,
    TAPS,
    add_spatial_taps,
    add_temporal_taps,
    column_pair,
    load_column,
    load_taps,
    own_patch,
    pack_tile,
    unpack_tile,
    zero_pixels,
)
from tileway.kernels_triton.vdn.rowwise import FLOOR, own_rows, sigmoid, silu

SIZES = ["heads", "frames", "height", "width", "run"]  # Triton must not specialise on these arguments


@triton.jit
def _activation(y, L2NORM: tl.constexpr):
    z = silu(y)
    if L2NORM:
        z *= tl.rsqrt(tl.maximum(tl.sum(z * z, 1, keep_dims=True), FLOOR))
    return z


@triton.jit
def _activation_backward(d, y, L2NORM: tl.constexpr):
    gain = sigmoid(y)
    z = y * gain
    if L2NORM:  # the norm removes the part of the gradient along z, unless it is clamped
        squares = tl.sum(z * z, 1, keep_dims=True)
        inverse_norm = tl.rsqrt(tl.maximum(squares, FLOOR))
        along = tl.where(squares < FLOOR, 0.0, tl.sum(d * z, 1, keep_dims=True) * inverse_norm * inverse_norm)
        d = (d - z * along) * inverse_norm
    return d * (gain + z * (1 - gain))


@triton.jit(do_not_specialize=["heads", "length"])
def vdn_activation(x, d_features, out, heads, length, DIM: tl.constexpr, TOKENS: tl.constexpr, L2NORM: tl.constexpr):
    """The features with no convolution if `d_features` is None, and otherwise the gradient of x.

    A program owns `TOKENS` rows of one head. Memory bandwidth bounds it.
    """
    batch, head, tokens = own_rows(length, heads, TOKENS)
    y = load_rows(x, batch, head, tokens, DIM).to(tl.float32)
    if d_features is None:
        rows = _activation(y, L2NORM)
    else:
        rows = _activation_backward(load_rows(d_features, batch, head, tokens, DIM).to(tl.float32), y, L2NORM)
    store_rows(out, batch, head, tokens, rows)


@triton.jit
def _round_patch(patch, TYPE: tl.constexpr):
    rounded = ()
    for i in tl.static_range(len(patch)):
        rounded += (patch[i].to(TYPE).to(tl.float32),)
    return rounded


@triton.jit(do_not_specialize=SIZES)
def vdn_features(
    x,
    taps,
    out,
    heads,
    frames,
    height,
    width,
    run,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    L2NORM: tl.constexpr,
    BACKWARD: tl.constexpr,
):
    """The convolutions and the activation in one pass, or the first half of their backward.

    A program owns a patch of one head over a run of frames. Shared memory holds the patch and its halo for the next
    frames, and registers the temporal sums that wait for them. Issue slots bound it: about half of its instructions are
    the 30 multiplications of each element.

    With `BACKWARD`, `out` comes with the features' gradient, and is left with the gradient before the activation. That
    is bf16 whatever the type of `out`: on a row near zero, the norm takes it beyond the range of fp16.
    """
    place, first, end = own_patch(heads, frames, height, width, run, COLUMNS)
    weights = load_taps(taps, place[1], DIM)
    # Only a load fixes a layout. This one reads nothing and leaves no instruction, but what is selected against it has
    # eight channels a thread. Otherwise the norm would sum over whole warps, with ten times the shuffles.
    never = tl.arange(0, 8)[:, None] < 0
    layout = tl.load(column_pair(out, place, first, 0, COLUMNS, DIM)[0], mask=never, other=0.0).to(tl.float32)

    pending = zero_pixels(4 * ROWS * COLUMNS, DIM)
    for frame in tl.range(tl.maximum(first - 2, 0), end + 2, num_stages=STAGES):
        # Run the spatial taps over this frame.
        sums = zero_pixels(ROWS * COLUMNS, DIM)
        for column in tl.static_range(COLUMNS + 4):
            sums = add_spatial_taps(sums, load_column(x, place, frame, frame < frames, column, DIM), weights, column)

        # Round the result as the reference does, and feed it to the temporal taps. They finish the frame two before.
        done, pending = add_temporal_taps(pending, _round_patch(sums, x[0].dtype.element_ty), weights)

        # Activate and store that frame, two columns at a time.
        for column in tl.static_range(0, COLUMNS, 2):
            y = tl.where(never, layout, pack_tile(done, column))
            ptrs, is_own = column_pair(out, place, frame - 2, column, COLUMNS, DIM)
            is_own &= frame - 2 >= first
            if BACKWARD:
                dy = _activation_backward(tl.load(ptrs, mask=is_own, other=0.0).to(tl.float32), y, L2NORM)
                tl.store(ptrs, dy.to(tl.bfloat16).to(ptrs.dtype.element_ty, bitcast=True), mask=is_own)
            else:
                tl.store(ptrs, _activation(y, L2NORM), mask=is_own)


@triton.jit
def _flip_taps(taps):
    """Returns the taps of the transposed convolutions."""
    flipped = ()
    for tap in tl.static_range(TAPS):
        flipped += (taps[24 - tap if tap < 25 else 54 - tap],)
    return flipped


@triton.jit
def _temporal_conv(inputs, flipped_taps, PIXELS: tl.constexpr):
    """Convolves five frames of a patch into one."""
    convolved = ()
    for i in tl.static_range(PIXELS):
        acc = inputs[i] * flipped_taps[29]
        for frame in tl.static_range(1, 5):
            acc = tl.fma(inputs[frame * PIXELS + i], flipped_taps[29 - frame], acc)
        convolved += (acc,)
    return convolved


@triton.jit
def _add_spatial_gradients(d_taps, pixels, patch, column: tl.constexpr):
    """This is `add_spatial_taps`, with the roles of the taps and the patch exchanged."""
    added = ()
    for tap in tl.static_range(25):
        acc = d_taps[tap]
        if column >= tap % 5 and column - tap % 5 < len(patch) // ROWS:
            for row in tl.static_range(ROWS):
                acc = tl.fma(pixels[row + tap // 5], patch[(column - tap % 5) * ROWS + row], acc)
        added += (acc,)
    return added


@triton.jit
def _add_temporal_gradients(d_taps, sums, inputs):
    added = ()
    for tap in tl.static_range(5):
        acc = d_taps[tap]
        for i in tl.static_range(len(sums)):
            acc = tl.fma(sums[i], inputs[(4 - tap) * len(sums) + i], acc)
        added += (acc,)
    return added


@triton.jit(do_not_specialize=SIZES)
def vdn_conv_backward(
    dy,  # the gradient after both convolutions
    x,
    taps,
    dx,
    d_taps,  # [programs, TAPS, DIM]: each program writes the terms in which its own part of x is a factor
    heads,
    frames,
    height,
    width,
    run,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The gradients of x and of the taps.

    A program owns a patch of x in one head over a run of frames. Shared memory holds the next frames of x, and of `dy`
    with its halo. Issue slots bound it: an element takes 65 multiplications.

    The convolutions commute, so the backward takes the temporal one to have come first. One read of `dy` then serves
    both the transposed spatial taps and their gradient, and nothing of the forward pass is computed again.
    """
    PIXELS: tl.constexpr = ROWS * COLUMNS
    place, first, end = own_patch(heads, frames, height, width, run, COLUMNS)
    weights = _flip_taps(load_taps(taps, place[1], DIM))
    pending = zero_pixels(4 * PIXELS, DIM)
    earlier = zero_pixels(4 * PIXELS, DIM)
    d_spatial = zero_pixels(25, DIM)
    d_temporal = zero_pixels(5, DIM)
    for frame in tl.range(first - 2, end + 2, num_stages=STAGES):
        # Extend x to the five frames around this one, and convolve them in time.
        inputs = earlier
        for column in tl.static_range(0, COLUMNS, 2):
            ptrs, is_inside = column_pair(x, place, frame + 2, column, COLUMNS, DIM)
            inputs += unpack_tile(tl.load(ptrs, mask=is_inside & (frame + 2 < end), other=0.0))
        convolved = _temporal_conv(inputs, weights, PIXELS)

        # Take this frame of dy back through the spatial taps, and add to the gradients of all the taps.
        sums = zero_pixels(PIXELS, DIM)
        for column in tl.static_range(COLUMNS + 4):
            pixels = load_column(dy, place, frame, (frame >= 0) & (frame < frames), column, DIM)
            sums = add_spatial_taps(sums, pixels, weights, column)
            d_spatial = _add_spatial_gradients(d_spatial, pixels, convolved, column)
        d_temporal = _add_temporal_gradients(d_temporal, sums, inputs)

        # Take it back through the temporal taps, which finish dx of the frame two before.
        done, pending = add_temporal_taps(pending, sums, weights)
        for column in tl.static_range(0, COLUMNS, 2):
            ptrs, is_inside = column_pair(dx, place, frame - 2, column, COLUMNS, DIM)
            tl.store(ptrs, pack_tile(done, column), mask=is_inside & (frame - 2 >= first))

        # Drop the oldest frame of x. Triton does not prefetch in a loop that hands a value on untouched, so an addition
        # of zero takes the place of a move.
        earlier = ()
        for i in tl.static_range(PIXELS, 5 * PIXELS):
            earlier += (inputs[i] + 0.0 if i < 4 * PIXELS else inputs[i],)

    d_weights = _flip_taps(d_spatial + d_temporal)
    for tap in tl.static_range(TAPS):
        tl.store(d_taps + tl.program_id(0).to(tl.int64) * (TAPS * DIM) + tap * DIM + tl.arange(0, DIM), d_weights[tap])
