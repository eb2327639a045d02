"""`I + a·A` and `b·B` of each frame and head, where `A = Σ β k kᵀ` and `B = Σ (βv) kᵀ`.

A program owns `ROWS` rows of both matrices, in registers, and streams the frame's tokens through shared memory.
Reading k and v bounds the speed.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import addresses
from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.vdn.vdn_terms import split


@triton.jit(do_not_specialize=["frames", "heads", "tokens"])
def vdn_statistics(
    k, v, beta, carry, write, a_scale, b_scale, frames, heads, tokens,
    DIM: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """`beta` is fp32 `[B, F, H, S]`, and `tokens` is S."""
    TYPE: tl.constexpr = k[0].dtype.element_ty
    frame, head, slab = unravel(tl.program_id(0), heads, DIM // ROWS)
    matrix = frame.to(tl.int64) * heads + head
    batch, first = frame // frames, frame % frames * tokens
    row, column = slab * ROWS + tl.arange(0, ROWS), tl.arange(0, DIM)

    # B is carried as bits, so that each turn waits for its last matmul. Otherwise Triton leaves that one running, and
    # the next turn overwrites its operands.
    a, b = tl.zeros([ROWS, DIM], tl.float32), tl.zeros([ROWS, DIM], tl.int32)
    for start in range(0, tokens, STEP):
        token = start + tl.arange(0, STEP)
        at, is_real = first + token, token < tokens
        keys = tl.load(addresses(k, batch, head, at[:, None], column[None, :]), is_real[:, None], 0.0)
        if ROWS == DIM:
            own_keys = tl.trans(keys)
        else:
            own_keys = tl.load(addresses(k, batch, head, at[None, :], row[:, None]), is_real[None, :], 0.0)
        values = tl.load(addresses(v, batch, head, at[None, :], row[:, None]), is_real[None, :], 0.0)
        weight = tl.load(beta + matrix * tokens + token[None, :], is_real[None, :], 0.0)
        # In fp16 the low term may be subnormal. That loses 2⁻²⁵ at most, which is nothing beside I.
        high, low = split(own_keys.to(tl.float32) * weight, TYPE)
        weighted = (values.to(tl.float32) * weight).to(TYPE)
        a = tl.dot(high, keys, tl.dot(low, keys, a))
        b = tl.dot(weighted, keys, b.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)

    cell = matrix * DIM * DIM + (row[:, None] * DIM + column[None, :])
    tl.store(write + cell, b.to(tl.float32, bitcast=True) * b_scale)
    tl.store(carry + cell, a * a_scale + tl.where(row[:, None] == column[None, :], 1.0, 0.0))
