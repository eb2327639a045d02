"""Split-KV attention of new tokens against a KV cache, to which it can first append their keys and values.

A *unit* is `ROWS` (token, query head) pairs of one sequence that read one KV head. A program owns a chunk of a unit's
keys, whose steps in flight fill its shared memory. A unit with several chunks leaves their results in `partials`, and
the last program to arrive merges them in order. Reading the cache bounds the speed, except for MLA's 128 heads.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.scalars import ADDRESS, load_floats, load_ints, offset_bytes
from tileway.kernels_triton.common.softmax import finish_softmax, init_softmax, merge_parts, online_softmax, sink_factor
from tileway.kernels_triton.common.tiles import unravel
from tileway.kernels_triton.decode import decode_schedules
from tileway.kernels_triton.decode.append import append
from tileway.kernels_triton.decode.cache import load_cache, locate
from tileway.kernels_triton.decode.heads import channel_mask, head_addresses

MERGED_ROWS = tl.constexpr(16)  # how many rows are merged at a time: four parts of them fit the registers
MARGIN = tl.constexpr(decode_schedules.MARGIN)
SCALARS = ["lengths", "starts", "table", "sinks", "k_scale", "v_scale", "q_lengths"]
FORMS = [f"{name}_form" for name in SCALARS]
SIZES = ["tokens", "kv_heads", "group", "capacity", "page_size", "pages", "window", "splits", "chunks", "least_chunk"]


@triton.jit
def _own_chunk(first_key, end_key, split, chunks, least_chunk, STEP: tl.constexpr):
    """Returns this program's range of steps, and how many programs have any. No other sequence affects them."""
    first = first_key // STEP
    steps = tl.where(first_key < end_key, tl.cdiv(end_key, STEP) - first, 0)
    size = tl.maximum(tl.cdiv(steps, chunks), least_chunk // STEP)
    return first + split * size, first + tl.minimum((split + 1) * size, steps), tl.maximum(tl.cdiv(steps, size), 1)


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
def _epilogue(result, row_lse, row, outputs, batch, kv_head, tokens, kv_heads, group):
    """Applies the sinks and the scale of v to finished rows, and stores them."""
    out, is_channel, lse, has_lse, sinks, sinks_form, factor = outputs
    token = row // group
    head = kv_head * group + row % group
    result *= (factor * sink_factor(row_lse, load_floats(sinks, sinks_form, head, float("-inf"))))[:, None]
    result = tl.where(row_lse[:, None] == float("-inf"), 0.0, result)  # a zero weight does not hide another row's NaN
    ptrs = head_addresses(out, batch, token[:, None], head[:, None], tl.arange(0, result.shape[1])[None, :])
    tl.store(ptrs, result, mask=(token[:, None] < tokens) & is_channel)
    is_wanted = (token < tokens) & (has_lse != 0)
    tl.store(lse + (batch.to(tl.int64) * tokens + token) * kv_heads * group + head, row_lse, mask=is_wanted)


@triton.jit(do_not_specialize=[*SCALARS, *FORMS, *SIZES, "lse", "has_lse", "counters", "table_row", "dim"])
def decode_attention(
    q,
    k,
    v,  # None if the values are the first `DIM` channels of `k`
    k_new,  # None if nothing is appended
    v_new,  # also None if `v` is a view of `k`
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
    q_lengths: ADDRESS,
    lengths_form,
    starts_form,
    table_form,
    sinks_form,
    k_scale_form,
    v_scale_form,
    q_lengths_form,
    has_lse,
    table_row,  # the bytes between two sequences' rows of the page table
    tokens,
    kv_heads,
    group,  # how many query heads read one KV head
    dim,  # the width of the values
    capacity,
    page_size,
    pages,
    window,
    splits,  # how many programs each unit has
    chunks,  # the most chunks that a unit's keys are cut into
    least_chunk,
    v_columns,  # the length of a transposed `v`, and otherwise None
    scale,  # includes `k_factor`
    softcap,
    k_factor,  # the cache's scales where they are numbers, and otherwise 1
    v_factor,
    DIM: tl.constexpr,  # `dim`, padded
    GRAIN: tl.constexpr,  # see `heads.grain`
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
    is_channel = channel_mask(dim, DIM, GRAIN)

    # Load its sequence's indices. With one out of range, the sequence reads and writes nothing, and its rows are NaN.
    length = tl.where(lengths_form == 0, capacity, load_ints(lengths, lengths_form, batch))
    start = load_ints(starts, starts_form, batch)
    count = tl.where(q_lengths_form == 0, tokens, load_ints(q_lengths, q_lengths_form, batch))
    is_valid = ((length | start | count) >= 0) & (tl.maximum(length, start) <= capacity) & (count <= tokens)
    length = tl.where(is_valid, length, 0).to(tl.int32)
    start = tl.where(is_valid, start, 0).to(tl.int32)
    count = tl.where(is_valid, count, 0).to(tl.int32)

    # The unit's keys run from its first token's window to its last token. Find this program's chunk of them.
    first_new = length - count
    first_token = tile * ROWS // group
    end_token = tl.minimum(tl.cdiv((tile + 1) * ROWS, group), count)
    first_key = tl.maximum(start, first_new + first_token + 1 - window)
    end_key = tl.where(first_token < end_token, first_new + end_token, 0)
    begin, end, parts = _own_chunk(first_key, end_key, split, chunks, least_chunk, STEP)
    if split >= parts:
        return
    paging = offset_bytes(table, batch.to(tl.int64) * table_row), table_form, page_size, pages

    # Write the chunk's new keys. The first program also writes those of the unit's tokens that `start` hides.
    if k_new is not None:
        first_written = tl.where(split == 0, tl.minimum(first_key, first_new + first_token), begin * STEP)
        end_written = tl.where(split == parts - 1, end_key, end * STEP)
        k_divisor = load_floats(k_scale, k_scale_form, kv_head, k_factor)
        v_divisor = load_floats(v_scale, v_scale_form, kv_head, v_factor)
        place = batch, kv_head, paging, first_new, first_written, end_written
        append(k, v, k_new, v_new, k_divisor, v_divisor, *place, is_channel, DIM, EXTRA, PAGED)

    # Load the queries, and find the keys that each of them sees. A token beyond `count` sees none.
    is_query = (token < count)[:, None]
    q_ptrs = head_addresses(q, batch, token[:, None], head[:, None], channels[None, :])
    queries = tl.load(q_ptrs, mask=is_query & is_channel, other=0.0)
    if EXTRA:
        extras = DIM + tl.arange(0, EXTRA)
        extra_ptrs = head_addresses(q, batch, token[:, None], head[:, None], extras[None, :])
        query_extras = tl.load(extra_ptrs, mask=is_query, other=0.0)
    score_scale = scale * load_floats(k_scale, k_scale_form, kv_head, 1.0)
    newest = tl.where(token < count, first_new + token, -1)
    oldest = tl.maximum(newest + 1 - window, start)

    acc, row_max, row_sum = init_softmax(ROWS, DIM)
    for step in range(begin, end):
        # Find the step's keys in the cache.
        key = step * STEP + tl.arange(0, STEP)
        is_read = (key >= first_key) & (key < end_key)
        page, slot, exists = locate(key, is_read, batch, *paging, PAGED)
        is_read = (is_read & exists)[:, None]

        # S = Q Kᵀ.
        keys = load_cache(k, page, slot, kv_head, channels, is_read & is_channel, TYPE, HAS_FP8)
        scores = tl.dot(queries, tl.trans(keys)) * score_scale
        if EXTRA:
            key_extras = load_cache(k, page, slot, kv_head, extras, is_read, TYPE, HAS_FP8)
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
            values = load_cache(v, page, slot, kv_head, channels, is_read & is_channel, TYPE, HAS_FP8)
        else:  # a mask that may change at any key would make each element a load of its own
            is_column = (key < v_columns)[:, None]
            values = load_cache(v, page, slot, kv_head, channels, is_column & is_channel, TYPE, HAS_FP8)
            values = tl.where(is_read, values, tl.zeros_like(values))
        acc = _add_weighted_values(acc, weights, values, tokens == 0)
    result, row_lse = finish_softmax(acc, row_max, tl.where(is_valid, row_sum, float("nan")))

    # A unit with one chunk is finished, and goes straight to the output.
    factor = v_factor * load_floats(v_scale, v_scale_form, kv_head, 1.0)
    outputs = out, is_channel, lse, has_lse, sinks, sinks_form, factor
    if parts == 1:
        _epilogue(result, row_lse, tile * ROWS + rows, outputs, batch, kv_head, tokens, kv_heads, group)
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
                _epilogue(
                    merged, merged_lse, tile * ROWS + merged_rows, outputs, batch, kv_head, tokens, kv_heads, group
                )
