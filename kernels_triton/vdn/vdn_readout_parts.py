"""What VDN's readout shares with its backward."""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import addresses
from tileway.kernels_triton.vdn.vdn_numbers import FLOOR, floored, silu
from tileway.kernels_triton.vdn.vdn_states import gathered
from tileway.kernels_triton.vdn.vdn_terms import fp16_scales


@triton.jit
def frame_tokens(frame, first, per_frame, STEP: tl.constexpr):
    """`STEP` tokens of a frame, with -1 past its end."""
    within = first + tl.arange(0, STEP)
    return tl.where(within < per_frame, frame * per_frame + within, -1)


@triton.jit
def load_strip(x, batch, head, tokens, first, WIDTH: tl.constexpr):
    at = addresses(x, batch, head, tokens[:, None], first + tl.arange(0, WIDTH)[None, :])
    return tl.load(at, mask=tokens[:, None] >= 0, other=0.0)


@triton.jit
def _queries(rows, inverse):
    """`unit(silu(rows))` rounded to their own type. It is at most 1, so fp16 holds it too."""
    queries = silu(rows) * inverse
    if rows.dtype.is_bf16():  # Veltkamp's splitting: casts would be slower, and `vdn_terms.rounded` may lose a NaN
        queries = (queries * 65536.0 + queries) - queries * 65536.0
    return queries.to(tl.float16)


@triton.jit
def narrowed(origin, first, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """A strip of G, scaled into fp16's range, and the factor that undoes this.

    bf16 would need no scale, but where all keys agree G has rank one, and the gradients then need its last bits.
    """
    state = gathered(origin, first, DIM, WIDTH)
    up, down = fp16_scales(tl.max(tl.max(tl.abs(state), 1), 0))
    return (state * up).to(tl.float16), down


@triton.jit
def read(rows, whole, origin, q, batch, head, tokens, WIDTH: tl.constexpr):
    """The readouts of `rows`, which are the tokens' q; the factor that normalised `silu(rows)`; whether it is clamped.

    `whole` is G from `narrowed`. One too large to keep is gathered again from `origin`, strip by strip.
    """
    DIM: tl.constexpr = rows.shape[1]
    squares = tl.sum(silu(rows) * silu(rows), 1, keep_dims=True)
    inverse = tl.rsqrt(floored(squares))
    if WIDTH == DIM:
        readouts = tl.dot(_queries(rows, inverse), tl.trans(whole[0])) * whole[1]
    else:
        readouts = tl.zeros(rows.shape, tl.float32)
        for first in tl.range(0, DIM, WIDTH, num_stages=1):
            strip, down = narrowed(origin, first, DIM, WIDTH)
            queries = _queries(load_strip(q, batch, head, tokens, first, WIDTH), inverse)
            readouts += tl.dot(queries, tl.trans(strip)) * down
    return readouts, inverse, squares < FLOOR
