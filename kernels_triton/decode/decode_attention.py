"""A few new tokens against a KV cache.

A *unit* is `ROWS` (token, query head) pairs of one sequence that read one KV head. A program owns a chunk of a unit's
keys, whose steps in flight fill its shared memory. A unit with several chunks leaves their results in `partials`, and
the last program to arrive joins them in order. Reading the cache bounds the speed, except for MLA's 128 heads.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import cells
from tileway.kernels_triton.common.scalars import ADDRESS, integers, moved, numbers
from tileway.kernels_triton.common.softmax_parts import advance, empty_softmax, merged, normalised, sink_share
from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.decode import decode_schedules
from tileway.kernels_triton.decode.decode_step import add_products, capped, load_cache, look_up

JOINED = tl.constexpr(16)  # rows at a time: four parts of them fit the registers
MARGIN = tl.constexpr(decode_schedules.MARGIN)
SCALARS = ["lengths", "starts", "table", "sinks", "k_scale", "v_scale"]
RUN_TIME = [
    *SCALARS, *(f"{name}_form" for name in SCALARS), "lse", "has_lse", "counters", "table_row",
    "tokens", "kv_heads", "group", "capacity", "page_size", "pages", "window", "splits", "chunks", "least_chunk",
]  # fmt: skip


@triton.jit
def _chunk(first_key, length, split, chunks, least_chunk, STEP: tl.constexpr):
    """This program's steps, and how many programs have any. Nothing here depends on another sequence."""
    first = first_key // STEP
    steps = tl.where(first_key < length, tl.cdiv(length, STEP) - first, 0)
    size = tl.maximum(tl.cdiv(steps, chunks), least_chunk // STEP)
    return first + split * size, first + tl.minimum((split + 1) * size, steps), tl.maximum(tl.cdiv(steps, size), 1)


@triton.jit
def _is_last(counter, parts):
    """Whether every other part is now visible. It leaves the counter at zero for the next launch."""
    tl.debug_barrier()  # one thread announces what all have written
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == parts - 1
    tl.store(counter, 0, mask=is_last)
    return is_last


@triton.jit
def _finish(result, joint, row, out, lse, has_lse, sinks, sinks_form, factor, batch, kv_head, tokens, kv_heads, group):
    token, head = row // group, kv_head * group + row % group
    result *= (factor * sink_share(joint, numbers(sinks, sinks_form, head, float("-inf"))))[:, None]
    at = cells(out, batch, token[:, None], head[:, None], tl.arange(0, result.shape[1])[None, :])
    tl.store(at, result, mask=token[:, None] < tokens)
    is_wanted = (token < tokens) & (has_lse != 0)
    tl.store(lse + (batch.to(tl.int64) * tokens + token) * kv_heads * group + head, joint, mask=is_wanted)


@triton.jit(do_not_specialize=RUN_TIME)
def decode_attention(
    q, k, v, out, lse, partials, counters: ADDRESS,
    lengths: ADDRESS, starts: ADDRESS, table: ADDRESS, sinks: ADDRESS, k_scale: ADDRESS, v_scale: ADDRESS,
    lengths_form, starts_form, table_form, sinks_form, k_scale_form, v_scale_form, has_lse, table_row,
    tokens, kv_heads, group, capacity, page_size, pages, window, splits, chunks, least_chunk, v_columns,
    scale, softcap, v_factor,
    DIM: tl.constexpr, EXTRA: tl.constexpr, PAGED: tl.constexpr, HAS_FP8: tl.constexpr,
    ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Keys have `EXTRA` channels after the `DIM` of the values. `v` is None where it is those first channels of `k`.

    `v_columns` is the length of a transposed `v`, else None.
    """
    TYPE: tl.constexpr = q[0].dtype.element_ty
    PITCH: tl.constexpr = DIM + MARGIN
    tiles = tl.cdiv(tokens * group, ROWS)
    outer, kv_head, tile = unravel(tl.program_id(0), kv_heads, tiles)  # neighbours read the same keys
    batch, split = outer // splits, outer % splits
    slots, channels = tl.arange(0, ROWS), tl.arange(0, DIM)
    token, head = (tile * ROWS + slots) // group, kv_head * group + (tile * ROWS + slots) % group
    is_row = token < tokens

    length = tl.where(lengths_form == 0, capacity, integers(lengths, lengths_form, batch))
    start = integers(starts, starts_form, batch)
    is_sound = (tl.minimum(length, start) >= 0) & (tl.maximum(length, start) <= capacity)
    length, start = tl.where(is_sound, length, 0).to(tl.int32), tl.where(is_sound, start, 0).to(tl.int32)
    first_key = tl.maximum(start, length - tokens + 1 - window)
    begin, end, parts = _chunk(first_key, length, split, chunks, least_chunk, STEP)
    if split >= parts:
        return

    own = cells(q, batch, token[:, None], head[:, None], channels[None, :])
    queries = tl.load(own, mask=is_row[:, None], other=0.0)
    if EXTRA:
        extras = DIM + tl.arange(0, EXTRA)
        own_extras = cells(q, batch, token[:, None], head[:, None], extras[None, :])
        query_extras = tl.load(own_extras, mask=is_row[:, None], other=0.0)
    rate = scale * numbers(k_scale, k_scale_form, batch * 0, 1.0)
    newest = length - tokens + token
    oldest = tl.maximum(newest + 1 - window, start)
    entries = moved(table, batch.to(tl.int64) * table_row)

    total, top, mass = empty_softmax(ROWS, DIM)
    for step in range(begin, end):
        key = step * STEP + tl.arange(0, STEP)
        is_read = (key >= first_key) & (key < length)
        if PAGED:
            page, place, exists = look_up(entries, table_form, key, is_read, page_size, pages)
            is_read &= exists
        else:
            page, place = tl.full((1,), batch, tl.int32), key
        keys = load_cache(k, page, place, kv_head, channels, is_read, TYPE, HAS_FP8)
        scores = tl.dot(queries, tl.trans(keys)) * rate
        if EXTRA:
            key_extras = load_cache(k, page, place, kv_head, extras, is_read, TYPE, HAS_FP8)
            scores += tl.dot(query_extras, tl.trans(key_extras)) * rate
        if softcap != 0:
            scores = capped(scores, softcap)
        if PAGED:
            scores = tl.where(exists[None, :], scores, float("nan"))
        scores = tl.where((key[None, :] >= oldest[:, None]) & (key[None, :] <= newest[:, None]), scores, float("-inf"))
        total, top, mass, weights = advance(total, top, mass, scores)
        if v is None:
            values = keys
        elif v_columns is None:
            values = load_cache(v, page, place, kv_head, channels, is_read, TYPE, HAS_FP8)
        else:  # a mask that may change at any key would make each element a load of its own
            values = load_cache(v, page, place, kv_head, channels, key < v_columns, TYPE, HAS_FP8)
            values = tl.where(is_read[:, None], values, tl.zeros_like(values))
        total = add_products(total, weights, values, tokens == 0)
    result, joint = normalised(total, top, tl.where(is_sound, mass, float("nan")))

    factor = v_factor * numbers(v_scale, v_scale_form, batch * 0, 1.0)
    ending = out, lse, has_lse, sinks, sinks_form, factor, batch, kv_head, tokens, kv_heads, group
    if parts == 1:
        _finish(result, joint, tile * ROWS + slots, *ending)
    else:
        unit, live = ((batch * kv_heads + kv_head) * tiles + tile).to(tl.int64), tokens * group - tile * ROWS
        size = tl.minimum(tokens * group, ROWS) * PITCH
        first_part = partials + unit * splits * size
        rows = first_part + split * size + slots * PITCH
        tl.store(rows[:, None] + channels[None, :], result, mask=is_row[:, None])
        tl.store(rows + DIM, joint, mask=is_row)
        if _is_last(counters.to(tl.pointer_type(tl.int32)) + unit, parts):
            for first in range(0, tl.minimum(live, ROWS), JOINED):
                some = first + tl.arange(0, JOINED)
                at, is_live = first_part + some * PITCH, some < live
                outs = at[:, None] + channels[None, :]
                whole, whole_lse = merged(outs, size, at + DIM, size, parts, is_live[:, None], is_live, 4)
                _finish(whole, whole_lse, tile * ROWS + some, *ending)
