"""Split-KV attention of a few new tokens against a KV cache.

A *unit* is `ROWS` (token, query head) pairs of one sequence that read one KV head. A program owns a chunk of a unit's
keys, whose steps in flight fill its shared memory. A unit with several chunks leaves their results in `partials`, and
the last program to arrive merges them in order. Reading the cache bounds the speed, except for MLA's 128 heads.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import element_addresses
from tileway.kernels_triton.common.scalars import ADDRESS, load_floats, load_ints, offset_bytes
from tileway.kernels_triton.common.softmax import finish_softmax, init_softmax, merge_parts, online_softmax, sink_factor
from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.decode import decode_schedules

MERGED_ROWS = tl.constexpr(16)  # how many rows are merged at a time: four parts of them fit the registers
MARGIN = tl.constexpr(decode_schedules.MARGIN)
SCALARS = ["lengths", "starts", "table", "sinks", "k_scale", "v_scale"]
FORMS = [f"{name}_form" for name in SCALARS]
SIZES = ["tokens", "kv_heads", "group", "capacity", "page_size", "pages", "window", "splits", "chunks", "least_chunk"]


@triton.jit
def _own_chunk(first_key, length, split, chunks, least_chunk, STEP: tl.constexpr):
    """Returns this program's range of steps, and how many programs have any. No other sequence affects them."""
    first = first_key // STEP
    steps = tl.where(first_key < length, tl.cdiv(length, STEP) - first, 0)
    size = tl.maximum(tl.cdiv(steps, chunks), least_chunk // STEP)
    return first + split * size, first + tl.minimum((split + 1) * size, steps), tl.maximum(tl.cdiv(steps, size), 1)


@triton.jit
def _look_up_pages(table, form, keys, mask, page_size, pages):
    """Returns each key's page, its slot there, and whether that page exists."""
    entry = (keys.to(tl.uint32) // page_size.to(tl.uint32)).to(tl.int32)
    page = load_ints(table, form, entry, mask)
    return page.to(tl.int32), keys - entry * page_size, (page >= 0) & (page < pages)


@triton.jit
def _load_cache(x, page, slot, head, channels, mask, TYPE: tl.constexpr, HAS_FP8: tl.constexpr):
    """Returns rows in `TYPE`, with zeros where they are masked. An fp8 cache arrives as bytes: SM80 lacks the type."""
    ptrs = element_addresses(x, page[:, None], slot[:, None], head, channels[None, :])
    rows = tl.load(ptrs, mask=mask[:, None], other=0)
    if rows.dtype == tl.uint8:
        if HAS_FP8:
            rows = rows.to(tl.float8e4nv, bitcast=True)
        else:  # placed under fp16's sign, the seven other bits make 2⁻⁸ of the value, subnormals included
            bits = rows.to(tl.uint16)
            bits = tl.where(bits & 0x7F == 0x7F, 0x7E00, (bits >> 7 << 15) | ((bits & 0x7F) << 7))
            rows = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    return rows.to(TYPE)


@triton.jit
def _apply_softcap(scores, softcap):
    """Returns `softcap · tanh(scores / softcap)`.

    Near 0 it takes the series: there the closed form cancels, and a large cap would magnify that.
    """
    size = tl.abs(scores) * (1 / softcap)
    decay = tl.exp(-2 * size)
    square = size * size
    closed_form = tl.where(scores < 0, -softcap, softcap) * (1 - decay) / (1 + decay)
    return tl.where(size < 0.125, scores * (1 + square * (square * (2 / 15) - 1 / 3)), closed_form)


@triton.jit
def _add_weighted_values(acc, weights, values, never):
    """Takes each weight as two 16-bit terms, since rounding it to one would be the largest error in the result.

    `never` must be false, in a way that the compiler cannot see.
    """
    high = weights.to(values.dtype)
    low = (weights - high.to(tl.float32)).to(values.dtype)
    acc = tl.dot(low, values, acc)
    if acc.shape[0] >= 64 and acc.shape[1] > 128:
        # Triton shares a product that feeds another among warps by rows alone, which spills. A branch hides the link.
        if never:
            acc = -acc
    return tl.dot(high, values, acc)


@triton.jit
def _arrives_last(counter, parts):
    """Returns whether every other part is now visible. The last program resets the counter for the next launch."""
    tl.debug_barrier()  # one thread announces what all have written
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == parts - 1
    tl.store(counter, 0, mask=is_last)
    return is_last


@triton.jit
def _epilogue(
    result, row_lse, row, out, lse, has_lse, sinks, sinks_form, factor, batch, kv_head, tokens, kv_heads, group
):
    """Applies the sinks and the scale of v to finished rows, and stores them."""
    token = row // group
    head = kv_head * group + row % group
    result *= (factor * sink_factor(row_lse, load_floats(sinks, sinks_form, head, float("-inf"))))[:, None]
    ptrs = element_addresses(out, batch, token[:, None], head[:, None], tl.arange(0, result.shape[1])[None, :])
    tl.store(ptrs, result, mask=token[:, None] < tokens)
    is_wanted = (token < tokens) & (has_lse != 0)
    tl.store(lse + (batch.to(tl.int64) * tokens + token) * kv_heads * group + head, row_lse, mask=is_wanted)


@triton.jit(do_not_specialize=[*SCALARS, *FORMS, *SIZES, "lse", "has_lse", "counters", "table_row"])
def decode_attention(
    q,
    k,
    v,  # None if the values are the first `DIM` channels of `k`
    out,
    lse,
    partials,  # fp32 [units, splits, rows, DIM + MARGIN]
    counters: ADDRESS,  # one int32 for each unit, zero between launches
    lengths: ADDRESS,
    starts: ADDRESS,
    table: ADDRESS,
    sinks: ADDRESS,
    k_scale: ADDRESS,
    v_scale: ADDRESS,
    lengths_form,
    starts_form,
    table_form,
    sinks_form,
    k_scale_form,
    v_scale_form,
    has_lse,
    table_row,  # the bytes between two sequences' rows of the page table
    tokens,
    kv_heads,
    group,  # how many query heads read one KV head
    capacity,
    page_size,
    pages,
    window,
    splits,  # how many programs each unit has
    chunks,  # the most chunks that a unit's keys are cut into
    least_chunk,
    v_columns,  # the length of a transposed `v`, and otherwise None
    scale,
    softcap,
    v_factor,
    DIM: tl.constexpr,
    EXTRA: tl.constexpr,  # how many channels the keys have beyond the `DIM` of the values
    PAGED: tl.constexpr,
    HAS_FP8: tl.constexpr,  # whether the chip can convert fp8
    ROWS: tl.constexpr,
    STEP: tl.constexpr,
):
    TYPE: tl.constexpr = q[0].dtype.element_ty
    PITCH: tl.constexpr = DIM + MARGIN

    # Find this program's unit. Neighbouring programs read the same keys.
    tiles = tl.cdiv(tokens * group, ROWS)
    outer, kv_head, tile = unravel(tl.program_id(0), kv_heads, tiles)
    batch = outer // splits
    split = outer % splits
    rows = tl.arange(0, ROWS)
    channels = tl.arange(0, DIM)
    token = (tile * ROWS + rows) // group
    head = kv_head * group + (tile * ROWS + rows) % group
    is_row = token < tokens

    # Find its chunk of the keys. A length or a start out of range reads nothing, and makes the rows NaN.
    length = tl.where(lengths_form == 0, capacity, load_ints(lengths, lengths_form, batch))
    start = load_ints(starts, starts_form, batch)
    is_valid = (tl.minimum(length, start) >= 0) & (tl.maximum(length, start) <= capacity)
    length = tl.where(is_valid, length, 0).to(tl.int32)
    start = tl.where(is_valid, start, 0).to(tl.int32)
    first_key = tl.maximum(start, length - tokens + 1 - window)
    begin, end, parts = _own_chunk(first_key, length, split, chunks, least_chunk, STEP)
    if split >= parts:
        return

    # Load the queries, and find the keys that each of them sees.
    q_ptrs = element_addresses(q, batch, token[:, None], head[:, None], channels[None, :])
    queries = tl.load(q_ptrs, mask=is_row[:, None], other=0.0)
    if EXTRA:
        extras = DIM + tl.arange(0, EXTRA)
        extra_ptrs = element_addresses(q, batch, token[:, None], head[:, None], extras[None, :])
        query_extras = tl.load(extra_ptrs, mask=is_row[:, None], other=0.0)
    score_scale = scale * load_floats(k_scale, k_scale_form, batch * 0, 1.0)
    newest = length - tokens + token
    oldest = tl.maximum(newest + 1 - window, start)
    own_table = offset_bytes(table, batch.to(tl.int64) * table_row)

    acc, row_max, row_sum = init_softmax(ROWS, DIM)
    for step in range(begin, end):
        # Find the step's keys in the cache.
        key = step * STEP + tl.arange(0, STEP)
        is_read = (key >= first_key) & (key < length)
        if PAGED:
            page, slot, exists = _look_up_pages(own_table, table_form, key, is_read, page_size, pages)
            is_read &= exists
        else:
            page = tl.full((1,), batch, tl.int32)
            slot = key

        # S = Q Kᵀ.
        keys = _load_cache(k, page, slot, kv_head, channels, is_read, TYPE, HAS_FP8)
        scores = tl.dot(queries, tl.trans(keys)) * score_scale
        if EXTRA:
            key_extras = _load_cache(k, page, slot, kv_head, extras, is_read, TYPE, HAS_FP8)
            scores += tl.dot(query_extras, tl.trans(key_extras)) * score_scale

        # Apply the cap and the mask, and update the online softmax. A visible key on no page makes its row NaN.
        if softcap != 0:
            scores = _apply_softcap(scores, softcap)
        if PAGED:
            scores = tl.where(exists[None, :], scores, float("nan"))
        scores = tl.where((key[None, :] >= oldest[:, None]) & (key[None, :] <= newest[:, None]), scores, float("-inf"))
        acc, row_max, row_sum, weights = online_softmax(acc, row_max, row_sum, scores)

        # O += P V.
        if v is None:
            values = keys
        elif v_columns is None:
            values = _load_cache(v, page, slot, kv_head, channels, is_read, TYPE, HAS_FP8)
        else:  # a mask that may change at any key would make each element a load of its own
            values = _load_cache(v, page, slot, kv_head, channels, key < v_columns, TYPE, HAS_FP8)
            values = tl.where(is_read[:, None], values, tl.zeros_like(values))
        acc = _add_weighted_values(acc, weights, values, tokens == 0)
    result, row_lse = finish_softmax(acc, row_max, tl.where(is_valid, row_sum, float("nan")))

    factor = v_factor * load_floats(v_scale, v_scale_form, batch * 0, 1.0)
    outputs = out, lse, has_lse, sinks, sinks_form, factor, batch, kv_head, tokens, kv_heads, group
    if parts == 1:
        _epilogue(result, row_lse, tile * ROWS + rows, *outputs)
    else:
        # Leave this chunk's result for the merge.
        unit = ((batch * kv_heads + kv_head) * tiles + tile).to(tl.int64)
        live_rows = tokens * group - tile * ROWS
        part_stride = tl.minimum(tokens * group, ROWS) * PITCH
        first_part = partials + unit * splits * part_stride
        own_part = first_part + split * part_stride + rows * PITCH
        tl.store(own_part[:, None] + channels[None, :], result, mask=is_row[:, None])
        tl.store(own_part + DIM, row_lse, mask=is_row)

        # The last program to arrive merges the results of all.
        if _arrives_last(counters.to(tl.pointer_type(tl.int32)) + unit, parts):
            for first in range(0, tl.minimum(live_rows, ROWS), MERGED_ROWS):
                merged_rows = first + tl.arange(0, MERGED_ROWS)
                row_ptrs = first_part + merged_rows * PITCH
                is_live = merged_rows < live_rows
                outs = row_ptrs[:, None] + channels[None, :]
                merged, merged_lse = merge_parts(
                    outs, part_stride, row_ptrs + DIM, part_stride, parts, is_live[:, None], is_live, UNROLL=4
                )
                _epilogue(merged, merged_lse, tile * ROWS + merged_rows, *outputs)
