"""VDN's readout `G · l2norm(silu(q))` with its epilogue, the gated RMS norm, and their backward.

None of G, the activated queries or the readouts passes through global memory. The backward is two kernels, because the
first has no registers left for dG.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import addresses, load_rows, store_rows
from tileway.kernels_triton.common.scalars import ADDRESS, load_floats
from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.vdn.rowwise import FLOOR, clamp_to_floor, inverse_rms, sigmoid, silu
from tileway.kernels_triton.vdn.split_matmul import fp16_scales
from tileway.kernels_triton.vdn.states import WINDOW, frame_index, gather_state, state_sources


@triton.jit
def _frame_tokens(frame, first, per_frame, STEP: tl.constexpr):
    """Returns `STEP` tokens of a frame, with -1 past its end."""
    offsets = first + tl.arange(0, STEP)
    return tl.where(offsets < per_frame, frame * per_frame + offsets, -1)


@triton.jit
def _load_strip(x, batch, head, tokens, first, WIDTH: tl.constexpr):
    ptrs = addresses(x, batch, head, tokens[:, None], first + tl.arange(0, WIDTH)[None, :])
    return tl.load(ptrs, mask=tokens[:, None] >= 0, other=0.0)


@triton.jit
def _activate_queries(rows, inverse_norm):
    """Returns `l2norm(silu(rows))` rounded to their own type. It is at most 1, so fp16 holds it too."""
    queries = silu(rows) * inverse_norm
    if rows.dtype.is_bf16():  # this is Veltkamp's splitting: casts would be slower, and `round_off_bits` may lose a NaN
        queries = (queries * 65536.0 + queries) - queries * 65536.0
    return queries.to(tl.float16)


@triton.jit
def _gather_as_fp16(sources, first, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Returns a strip of G, scaled into fp16's range, and the factor that undoes this.

    bf16 would need no scale, but where all keys agree G has rank one, and the gradients then need its last bits.
    """
    state = gather_state(sources, first, DIM, WIDTH)
    up, down = fp16_scales(tl.max(tl.max(tl.abs(state), 1), 0))
    return (state * up).to(tl.float16), down


@triton.jit
def _read_out(rows, state, sources, q, batch, head, tokens, WIDTH: tl.constexpr):
    """Returns the readouts of `rows` of q, the inverse norm of `silu(rows)`, and whether that norm is clamped.

    `state` is G from `_gather_as_fp16`. One too large to keep is gathered again from `sources`, strip by strip.
    """
    DIM: tl.constexpr = rows.shape[1]
    squares = tl.sum(silu(rows) * silu(rows), 1, keep_dims=True)
    inverse_norm = tl.rsqrt(clamp_to_floor(squares))
    if WIDTH == DIM:
        readouts = tl.dot(_activate_queries(rows, inverse_norm), tl.trans(state[0])) * state[1]
    else:
        readouts = tl.zeros(rows.shape, tl.float32)
        for first in tl.range(0, DIM, WIDTH, num_stages=1):
            strip, down = _gather_as_fp16(sources, first, DIM, WIDTH)
            queries = _activate_queries(_load_strip(q, batch, head, tokens, first, WIDTH), inverse_norm)
            readouts += tl.dot(queries, tl.trans(strip)) * down
    return readouts, inverse_norm, squares < FLOOR


@triton.jit(do_not_specialize=["weight", "weight_form", "per_frame", "span", *WINDOW])
def vdn_readout(
    q,
    gate,
    out,
    states,
    decays,
    weight: ADDRESS,
    weight_form,
    eps,
    per_frame,
    span,
    frames,
    heads,
    chunk,
    radius,
    dropped,
    slots,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
):
    """A program owns `span` tokens of one frame and head.

    Shared memory holds the frame's G and the steps of q and gate in flight. Memory bandwidth bounds it.
    """
    batch, frame, piece = unravel(tl.program_id(0) // heads, frames, tl.cdiv(per_frame, span))
    head = tl.program_id(0) % heads
    sources = state_sources(states, decays, batch, frame, head, frames, heads, chunk, radius, dropped, slots, DIM)
    state = _gather_as_fp16(sources, 0, DIM, WIDTH)
    weights = load_floats(weight, weight_form, tl.arange(0, DIM), 1.0)[None, :]
    for first in tl.range(piece * span, tl.minimum(piece * span + span, per_frame), STEP, num_stages=STAGES):
        # Load q and the gate.
        tokens = _frame_tokens(frame, first, per_frame, STEP)
        rows = load_rows(q, batch, head, tokens, DIM)
        gates = load_rows(gate, batch, head, tokens, DIM)

        # Read G out, and apply the epilogue.
        readouts = _read_out(rows, state, sources, q, batch, head, tokens, WIDTH)[0]
        store_rows(out, batch, head, tokens, readouts * inverse_rms(readouts, eps) * weights * gates.to(tl.float32))


@triton.jit(do_not_specialize=["weight", "weight_form", "per_frame", *WINDOW])
def vdn_readout_backward(
    q,
    gate,
    d_out,
    d_gate,
    d_readouts,  # is left for `vdn_readout_dq`, in bf16 for its range
    row_stats,  # [batch, frames, heads, 2, per_frame], left for it too: each query's inverse norm, and d_query · query
    d_weights,  # [batch, frames, heads, DIM]: each program's share of the weight's gradient
    states,
    decays,
    weight: ADDRESS,
    weight_form,
    eps,
    per_frame,
    frames,
    heads,
    chunk,
    radius,
    dropped,
    slots,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
):
    """The backward of the epilogue. A program owns a whole frame of one head.

    Shared memory holds the frame's G and the steps of q, gate and `d_out` in flight. Memory bandwidth bounds it.
    """
    batch, frame, head = unravel(tl.program_id(0), frames, heads)
    index = frame_index(batch, frame, head, frames, heads)
    sources = state_sources(states, decays, batch, frame, head, frames, heads, chunk, radius, dropped, slots, DIM)
    state = _gather_as_fp16(sources, 0, DIM, WIDTH)
    weights = load_floats(weight, weight_form, tl.arange(0, DIM), 1.0)[None, :]
    d_weight = tl.zeros((STEP // 16, 8, DIM), tl.float32)  # the loop sums only the rows that one thread holds
    for first in tl.range(0, per_frame, STEP, num_stages=STAGES):
        # Recompute the readouts and their inverse RMS, which for padding is infinite if eps is 0.
        tokens = _frame_tokens(frame, first, per_frame, STEP)
        rows = load_rows(q, batch, head, tokens, DIM)
        readouts, inverse_norm, is_clamped = _read_out(rows, state, sources, q, batch, head, tokens, WIDTH)
        is_token = tokens[:, None] >= 0
        rstd = tl.where(is_token, inverse_rms(readouts, eps), 0.0)

        # Go back through the gate and the weight. If d_out and the gate were multiplied by each other first, they
        # would get no swizzle in shared memory.
        d_rows = load_rows(d_out, batch, head, tokens, DIM).to(tl.float32) * rstd
        d_weighted = d_rows * load_rows(gate, batch, head, tokens, DIM).to(tl.float32)
        d_weight += tl.sum(tl.reshape(d_weighted * readouts, (STEP // 16, 2, 8, DIM)), 1)
        d_direct = d_weighted * weights

        # Go back through the RMS norm, and store both gradients.
        overlap = tl.sum(d_direct * readouts, 1, keep_dims=True) * rstd * rstd
        store_rows(d_gate, batch, head, tokens, d_rows * readouts * weights)
        store_rows(d_readouts, batch, head, tokens, d_direct - readouts * (overlap * (1 / DIM)))

        # Store the row statistics. But for eps the output ignores a query's length, so `d_query · query` needs no
        # terms that cancel.
        stats = row_stats + index * 2 * per_frame + first + tl.arange(0, STEP)[:, None]
        tl.store(stats, inverse_norm, mask=is_token)
        tl.store(stats + per_frame, tl.where(is_clamped, 0.0, overlap * eps), mask=is_token)
    tl.store(d_weights + index * DIM + tl.arange(0, DIM), tl.sum(tl.sum(d_weight, 1), 0))


@triton.jit(do_not_specialize=["per_frame", *WINDOW])
def vdn_readout_dq(
    q,
    d_readouts,
    dq,
    row_stats,
    d_gathered,
    states,
    decays,
    per_frame,
    frames,
    heads,
    chunk,
    radius,
    dropped,
    slots,
    DIM: tl.constexpr,
    STEP: tl.constexpr,
    WIDTH: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Computes dq and each frame's dG, from what `vdn_readout_backward` leaves.

    A program owns `WIDTH` key channels of one frame and head, and keeps its part of dG in registers. Shared memory
    holds its part of G, and the steps of q and `d_readouts` in flight. Memory bandwidth bounds it: the programs of a
    frame are neighbours, so that they share `d_readouts` in L2.
    """
    batch, frame, head = unravel(tl.program_id(0) // (DIM // WIDTH), frames, heads)
    index = frame_index(batch, frame, head, frames, heads)
    first_key = tl.program_id(0) % (DIM // WIDTH) * WIDTH
    keys = first_key + tl.arange(0, WIDTH)[None, :]
    sources = state_sources(states, decays, batch, frame, head, frames, heads, chunk, radius, dropped, slots, DIM)
    state = gather_state(sources, first_key, DIM, WIDTH).to(tl.bfloat16)
    d_state = tl.zeros((DIM, WIDTH), tl.float32)
    for first in tl.range(0, per_frame, STEP, num_stages=STAGES):
        # Load the row statistics, q and the readouts' gradient.
        tokens = _frame_tokens(frame, first, per_frame, STEP)
        stats = row_stats + index * 2 * per_frame + first + tl.arange(0, STEP)
        inverse_norm = tl.load(stats, mask=tokens >= 0, other=0.0)[:, None]
        along = tl.load(stats + per_frame, mask=tokens >= 0, other=0.0)[:, None]
        y = _load_strip(q, batch, head, tokens, first_key, WIDTH).to(tl.float32)
        d_rows = load_rows(d_readouts, batch, head, tokens, DIM)

        # Go back through G, and recompute the activation and its slope.
        d_queries = tl.dot(d_rows, state)
        y += d_queries * 0.0  # this gives y the matmul's layout: Triton would otherwise compute what follows in two
        gain = sigmoid(y)
        queries = y * gain * inverse_norm
        slope = gain * inverse_norm + queries * (1 - gain)

        # Add to dG, and store dq.
        d_state = tl.dot(tl.trans(d_rows), queries.to(tl.bfloat16), d_state)
        ptrs = addresses(dq, batch, head, tokens[:, None], keys)
        tl.store(ptrs, (d_queries - queries * along) * slope, mask=tokens[:, None] >= 0)
    tl.store(d_gathered + index * (DIM * DIM) + tl.arange(0, DIM)[:, None] * DIM + keys, d_state)
