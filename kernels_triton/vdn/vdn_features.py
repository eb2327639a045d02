"""The convolutions and the activation of k or v in one pass, or the first half of their backward.

A program owns a patch of one head over a run of frames, as `vdn_conv.py` describes. Shared memory holds the patch and
its margin for the next frames, and registers the temporal sums that wait for them. Issue slots bound it: about half of
its instructions are the 30 multiplications of each element.
"""

# Tuples grow here, as Triton has no lists.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from tileway.kernels_triton.vdn.vdn_conv import (
    ROWS,
    SIZES,
    load_column,
    load_taps,
    own_patch,
    pair,
    rolled,
    spread,
    together,
    zeros,
)
from tileway.kernels_triton.vdn.vdn_features_parts import activated, activated_backward


@triton.jit(do_not_specialize=SIZES)
def vdn_features(
    x, taps, out, heads, frames, height, width, run,
    DIM: tl.constexpr, COLUMNS: tl.constexpr, STAGES: tl.constexpr, L2NORM: tl.constexpr, BACKWARD: tl.constexpr,
):  # fmt: skip
    """With `BACKWARD`, `out` comes with the features' gradient, and is left with the one before the activation.

    That one is bf16 whatever the type of `out`: on a row near zero, `unit` takes it beyond the range of fp16.
    """
    place, first, end = own_patch(heads, frames, height, width, run, COLUMNS)
    weights = load_taps(taps, place[1], DIM)
    # Only a load fixes a layout. This one reads nothing and leaves no instruction, but what is selected against it has
    # eight channels a thread. Otherwise `unit` would sum over whole warps, with ten times the shuffles.
    never = tl.arange(0, 8)[:, None] < 0
    layout = tl.load(pair(out, place, first, 0, COLUMNS, DIM)[0], mask=never, other=0.0).to(tl.float32)

    pending = zeros(4 * ROWS * COLUMNS, DIM)
    for frame in tl.range(tl.maximum(first - 2, 0), end + 2, num_stages=STAGES):
        sums = zeros(ROWS * COLUMNS, DIM)
        for column in tl.static_range(COLUMNS + 4):
            sums = spread(sums, load_column(x, place, frame, frame < frames, column, DIM), weights, column)
        done, pending = rolled(pending, _rounded(sums, x[0].dtype.element_ty), weights)
        for column in tl.static_range(0, COLUMNS, 2):
            y = tl.where(never, layout, together(done, column))
            at, is_own = pair(out, place, frame - 2, column, COLUMNS, DIM)
            is_own &= frame - 2 >= first
            if BACKWARD:
                dy = activated_backward(tl.load(at, mask=is_own, other=0.0).to(tl.float32), y, L2NORM)
                tl.store(at, dy.to(tl.bfloat16).to(at.dtype.element_ty, bitcast=True), mask=is_own)
            else:
                tl.store(at, activated(y, L2NORM), mask=is_own)


@triton.jit
def _rounded(patch, TYPE: tl.constexpr):
    rounded = ()
    for i in tl.static_range(len(patch)):
        rounded += (patch[i].to(TYPE).to(tl.float32),)
    return rounded
