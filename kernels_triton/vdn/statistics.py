"""The statistics of each frame and head, `A = Σ β k kᵀ` and `B = Σ (βv) kᵀ`, and their backward.

Here `beta` is fp32 `[batch, frames, heads, tokens]`, and `tokens` counts the tokens of one frame.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import addresses
from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.vdn.split_matmul import fp16_scales, split

SIZES = ["frames", "heads", "tokens"]


@triton.jit(do_not_specialize=SIZES)
def vdn_statistics(
    k,
    v,
    beta,
    carry,  # takes I + a_scale · A
    write,  # takes b_scale · B
    a_scale,
    b_scale,
    frames,
    heads,
    tokens,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    """A program owns `ROWS` rows of both matrices, in registers, and streams the frame's tokens through shared memory.

    Reading k and v bounds the speed.
    """
    TYPE: tl.constexpr = k[0].dtype.element_ty
    frame, head, slab = unravel(tl.program_id(0), heads, DIM // ROWS)
    matrix = frame.to(tl.int64) * heads + head
    batch = frame // frames
    first = frame % frames * tokens
    row = slab * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, DIM)

    # B is carried as bits, so that each iteration waits for its last matmul. Otherwise Triton leaves that one running,
    # and the next iteration overwrites its operands.
    a = tl.zeros([ROWS, DIM], tl.float32)
    b = tl.zeros([ROWS, DIM], tl.int32)
    for start in range(0, tokens, STEP):
        # Load the keys, and this program's channels of the keys and values, transposed.
        offset = start + tl.arange(0, STEP)
        token = first + offset
        is_token = offset < tokens
        keys = tl.load(addresses(k, batch, head, token[:, None], column[None, :]), is_token[:, None], 0.0)
        if ROWS == DIM:
            own_keys = tl.trans(keys)
        else:
            own_keys = tl.load(addresses(k, batch, head, token[None, :], row[:, None]), is_token[None, :], 0.0)
        values = tl.load(addresses(v, batch, head, token[None, :], row[:, None]), is_token[None, :], 0.0)

        # Weight them by β. In fp16 the low term of βk may be subnormal. That loses 2⁻²⁵ at most, nothing beside I.
        betas = tl.load(beta + matrix * tokens + offset[None, :], is_token[None, :], 0.0)
        high, low = split(own_keys.to(tl.float32) * betas, TYPE)
        weighted = (values.to(tl.float32) * betas).to(TYPE)

        # A += (βk) kᵀ and B += (βv) kᵀ.
        a = tl.dot(high, keys, tl.dot(low, keys, a))
        b = tl.dot(weighted, keys, b.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)

    index = matrix * DIM * DIM + (row[:, None] * DIM + column[None, :])
    tl.store(write + index, b.to(tl.float32, bitcast=True) * b_scale)
    tl.store(carry + index, a * a_scale + tl.where(row[:, None] == column[None, :], 1.0, 0.0))


@triton.jit
def _scaled_split(x, TYPE: tl.constexpr):
    """Returns the high and the low term of `x`, and the number that their products must be multiplied by."""
    up, down = 1.0, 1.0
    if TYPE.is_fp16():
        up, down = fp16_scales(tl.maximum(tl.max(tl.abs(x)), 1e-12))  # the floor keeps ratios of scales finite
    high, low = split(x * up, TYPE)
    return high, low, down


@triton.jit
def _dot_terms(rows, terms, acc):
    return tl.dot(rows, terms[0], tl.dot(rows, terms[1], acc))


@triton.jit(do_not_specialize=SIZES)
def vdn_statistics_backward(
    da,
    db,
    k,
    v,
    beta,
    dk,
    dv,
    d_beta_parts,  # [batch, frames, heads, DIM / COLUMNS, tokens]: each program's share of dβ
    a_scale,
    b_scale,
    frames,
    heads,
    tokens,
    DIM: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEP: tl.constexpr,
):
    """With `M = dA + dAᵀ`, a token has `dk = β (k M + v dB)`, `dv = β k dBᵀ` and `dβ = ½ k M · k + k dBᵀ · v`.

    A program owns `COLUMNS` channels of dk and dv in one frame and head. Its parts of M and dB stay in shared memory,
    as two terms each, while the tokens stream past. Moving k, v, dk and dv bounds the speed.
    """
    TYPE: tl.constexpr = k[0].dtype.element_ty
    frame, head, slab = unravel(tl.program_id(0), heads, DIM // COLUMNS)
    matrix = frame.to(tl.int64) * heads + head
    batch = frame // frames
    first = frame % frames * tokens
    channel = tl.arange(0, DIM)
    column = slab * COLUMNS + tl.arange(0, COLUMNS)[None, :]

    # Load this program's columns of M, dB and dBᵀ.
    da += matrix * DIM * DIM
    db += matrix * DIM * DIM
    straight = channel[:, None] * DIM + column
    transposed = channel[:, None] + column * DIM
    half = tl.load(da + straight)
    m = _scaled_split((half + (tl.trans(half) if COLUMNS == DIM else tl.load(da + transposed))) * a_scale, TYPE)
    b = _scaled_split(tl.load(db + straight) * b_scale, TYPE)
    if COLUMNS == DIM:
        b_transposed = tl.trans(b[0]), tl.trans(b[1]), b[2]
    else:
        b_transposed = _scaled_split(tl.load(db + transposed) * b_scale, TYPE)

    zeros = tl.zeros([STEP, COLUMNS], tl.float32)
    for start in range(0, tokens, STEP):
        # Load the tokens' keys, values and β.
        offset = start + tl.arange(0, STEP)
        token = first + offset[:, None]
        is_token = offset[:, None] < tokens
        keys = tl.load(addresses(k, batch, head, token, channel[None, :]), is_token, 0.0)
        values = tl.load(addresses(v, batch, head, token, channel[None, :]), is_token, 0.0)
        betas = tl.load(beta + matrix * tokens + offset, offset < tokens, 0.0)[:, None]
        if COLUMNS == DIM:
            own_keys, own_values = keys, values
        else:
            own_keys = tl.load(addresses(k, batch, head, token, column), is_token, 0.0)
            own_values = tl.load(addresses(v, batch, head, token, column), is_token, 0.0)

        # k M gives the first term of dβ, and with v dB added it gives dk.
        acc = _dot_terms(keys, m, zeros)
        d_beta = tl.sum(acc * own_keys.to(tl.float32), 1) * (0.5 * m[2])
        acc = _dot_terms(values, b, acc * (m[2] / b[2]))
        tl.store(addresses(dk, batch, head, token, column), acc * (betas * b[2]), is_token)

        # k dBᵀ gives the second term of dβ, and dv.
        acc = _dot_terms(keys, b_transposed, zeros)
        d_beta += tl.sum(acc * own_values.to(tl.float32), 1) * b_transposed[2]
        tl.store(addresses(dv, batch, head, token, column), acc * (betas * b_transposed[2]), is_token)
        tl.store(d_beta_parts + tl.program_id(0).to(tl.int64) * tokens + offset, d_beta, offset < tokens)
