"""Each token's gradients. With `M = dA + dAᵀ`: `dk = β (k M + v dB)`, `dv = β k dBᵀ` and `dβ = ½ k M · k + k dBᵀ · v`.

A program owns `COLUMNS` channels of dk and dv in one frame and head, and their share of dβ. Its parts of M and dB stay
in shared memory, as two terms each, while the tokens stream past. Moving k, v, dk and dv bounds the speed.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import addresses
from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.vdn.vdn_terms import fp16_scales, split


@triton.jit
def _terms(x, TYPE: tl.constexpr):
    """Two terms, and the number that their products must be multiplied by."""
    up, down = 1.0, 1.0
    if TYPE.is_fp16():
        up, down = fp16_scales(tl.maximum(tl.max(tl.abs(x)), 1e-12))  # the floor keeps ratios of scales finite
    high, low = split(x * up, TYPE)
    return high, low, down


@triton.jit
def _add_product(total, rows, terms):
    return tl.dot(rows, terms[0], tl.dot(rows, terms[1], total))


@triton.jit(do_not_specialize=["frames", "heads", "tokens"])
def vdn_statistics_backward(
    da, db, k, v, beta, dk, dv, shares, a_scale, b_scale, frames, heads, tokens,
    DIM: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """`beta` is fp32 `[B, F, H, S]`, `shares` is `[B, F, H, DIM / COLUMNS, S]`, and `tokens` is S."""
    TYPE: tl.constexpr = k[0].dtype.element_ty
    frame, head, slab = unravel(tl.program_id(0), heads, DIM // COLUMNS)
    matrix = frame.to(tl.int64) * heads + head
    batch, first = frame // frames, frame % frames * tokens
    channel, column = tl.arange(0, DIM), slab * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    da, db = da + matrix * DIM * DIM, db + matrix * DIM * DIM
    straight, across = channel[:, None] * DIM + column, channel[:, None] + column * DIM

    half = tl.load(da + straight)
    m = _terms((half + (tl.trans(half) if COLUMNS == DIM else tl.load(da + across))) * a_scale, TYPE)
    b = _terms(tl.load(db + straight) * b_scale, TYPE)
    if COLUMNS == DIM:
        b_transposed = tl.trans(b[0]), tl.trans(b[1]), b[2]
    else:
        b_transposed = _terms(tl.load(db + across) * b_scale, TYPE)

    zeros = tl.zeros([STEP, COLUMNS], tl.float32)
    for start in range(0, tokens, STEP):
        token = start + tl.arange(0, STEP)
        at, is_real = first + token[:, None], token[:, None] < tokens
        keys = tl.load(addresses(k, batch, head, at, channel[None, :]), is_real, 0.0)
        values = tl.load(addresses(v, batch, head, at, channel[None, :]), is_real, 0.0)
        weight = tl.load(beta + matrix * tokens + token, token < tokens, 0.0)[:, None]
        if COLUMNS == DIM:
            own_keys, own_values = keys, values
        else:
            own_keys = tl.load(addresses(k, batch, head, at, column), is_real, 0.0)
            own_values = tl.load(addresses(v, batch, head, at, column), is_real, 0.0)

        total = _add_product(zeros, keys, m)
        share = tl.sum(total * own_keys.to(tl.float32), 1) * (0.5 * m[2])
        total = _add_product(total * (m[2] / b[2]), values, b)
        tl.store(addresses(dk, batch, head, at, column), total * (weight * b[2]), is_real)

        total = _add_product(zeros, keys, b_transposed)
        share += tl.sum(total * own_values.to(tl.float32), 1) * b_transposed[2]
        tl.store(addresses(dv, batch, head, at, column), total * (weight * b_transposed[2]), is_real)
        tl.store(shares + tl.program_id(0).to(tl.int64) * tokens + token, share, token < tokens)
