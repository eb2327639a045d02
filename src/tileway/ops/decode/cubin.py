"""The `cubin` route: the launcher of decode.cu."""

from __future__ import annotations

from ctypes import Structure, c_float, c_int, c_int64
from functools import partial

import torch
from torch import Tensor

from tileway.ops.decode.cubin_merge import merge as merge  # noqa: PLC0414  # the rest of `Backend`
from tileway.ops.decode.interface import Run, Settings, Tensors
from tileway.ops.decode.splits import LEAST_CHUNK, Splits, splits
from tileway.ops.operands import copy_reason, readable
from tileway.runtime import counters
from tileway.runtime.kernel import TYPE_NAMES, kernel, multiprocessors
from tileway.runtime.replay import Divisor, Replay, Scalars, Strides

ROWS, WARPS, WIDTH, EXTRA, STEP = 16, 8, 128, 4, 16  # as in decode.cu and its headers
LEAST_ROWS = 4  # for 128 heads on 64 keys: 3.6 µs, against 4.1 with 2 rows, 3.8 with 8 and 4.7 with 16
EXCHANGE_BYTES = 16 * 1024
POINTERS = len(Tensors._fields) + 2  # then the partial results and their counters
MAX_KEYS = 1 << 30


class Layout(Structure):
    """Mirrors the rest of `Params` in decode_params.cuh."""

    _fields_ = (
        *((name, Strides) for name in ("q", "k", "v", "out")),
        *(("v_channel", c_int64), ("pages_row", c_int64)),
        *((name, Scalars) for name in Tensors._fields[5:]),
        *((name, Divisor) for name in ("row_tiles", "kv_heads", "splits", "group", "page_size", "chunks", "quads")),
        *((name, c_int) for name in ("tokens", "block_rows", "capacity", "page_count", "window", "least", "team_bits")),
        *((name, c_float) for name in ("scale", "softcap", "v_factor")),
    )


def is_transposed(v: Tensor, *, is_paged: bool) -> bool:
    """Whether the kernel can read `v` in place as a view of a `[B, Hkv, D, N]` cache: four keys at a time."""
    steps = [v.stride(axis) for axis in (0, 2, 3) if v.shape[axis] > 1]
    start = v.storage_offset() if v.is_meta else v.data_ptr() // v.element_size()
    is_aligned = not any(step % 4 for step in (start, *steps, v.shape[1] if is_paged else 0))
    return v.stride(1) == 1 and v.stride(3) != 1 and is_aligned


def prepare(tensors: Tensors, settings: Settings) -> Run:
    q, k, v, out, *_ = tensors
    transposed = is_transposed(v, is_paged=tensors.page_table is not None)
    if any(copy_reason(x) for x in (q, k, out, *(() if transposed else (v,)))):
        return partial(_through_copies, settings, transposed)
    (batch, tokens, heads, dim), (pages, page_size, kv_heads, _), table = q.shape, k.shape, tensors.page_table
    capacity = page_size * (1 if table is None else table.shape[1])
    window, rows = min(settings.window or MAX_KEYS, MAX_KEYS), tokens * heads // kv_heads
    keys, width = min(capacity, window + tokens + STEP), min(dim, WIDTH)
    block_rows = _block_rows(rows, keys, multiprocessors(q.device) // (batch * kv_heads))
    row_tiles = -(-rows // block_rows)
    units = batch * kv_heads * row_tiles
    cuts = splits(
        units, keys, multiprocessors(q.device), is_ragged=tensors.lengths is not None,
        is_deterministic=settings.is_deterministic,
    )  # fmt: skip
    if units > counters.MOST and not settings.is_deterministic:
        cuts = Splits(1, 1)
    layout = Layout(
        *map(Strides.of, (q, k, v, out)), v.stride(3), 0 if table is None else table.stride(0),
        *map(Scalars.of, tensors[5:]),
        *map(Divisor.of, (row_tiles, kv_heads, cuts.blocks, heads // kv_heads, page_size, cuts.chunks, dim // 4)),
        tokens, block_rows, capacity, pages, window, LEAST_CHUNK, (dim // width).bit_length() - 1,
        settings.scale * settings.k_scale, settings.softcap or 0, settings.v_scale,
    )  # fmt: skip
    name = f"decode_{TYPE_NAMES[q.dtype]}_{TYPE_NAMES[k.dtype]}_{width}_{'columns' if transposed else 'rows'}"
    function = kernel("portable/decode/attention", name, q.device, shared=_shared_bytes(ROWS, 2 * WIDTH))
    launch = Replay(function, units * cuts.blocks, POINTERS, layout, _shared_bytes(block_rows, dim))
    if cuts.blocks == 1:
        return lambda each: launch(*[0 if x is None else x.data_ptr() for x in each], 0, 0)
    return partial(_split, launch, units, units * cuts.blocks * block_rows * (dim + EXTRA))


def _block_rows(rows: int, keys: int, processors: int) -> int:
    """A short call takes as long as one block, so its rows spread over the `processors` that a KV head can have."""
    spread = max(-(-rows // processors), LEAST_ROWS) if processors and keys <= LEAST_CHUNK else ROWS
    return min(rows, spread, ROWS)


def _shared_bytes(rows: int, dim: int) -> int:
    return 4 * WARPS * rows * (min(dim, WIDTH) + EXTRA) + (EXCHANGE_BYTES if dim > WIDTH else 0)


def _split(launch: Replay, units: int, floats: int, tensors: Tensors) -> None:
    q = tensors.q
    partials = q.new_empty(floats, dtype=torch.float32)
    zeros = q.new_zeros(units, dtype=torch.int32) if units > counters.MOST else None
    arrivals = counters.address(q.get_device(), units) if zeros is None else zeros.data_ptr()
    launch(*[0 if x is None else x.data_ptr() for x in tensors], partials.data_ptr(), arrivals)


def _through_copies(settings: Settings, transposed: bool, tensors: Tensors) -> None:
    q, k, v, out, *_ = tensors
    result = q.new_empty(out.shape) if copy_reason(out) else out
    copies = tensors._replace(q=readable(q), k=readable(k), v=v if transposed else readable(v), out=result)
    prepare(copies, settings)(copies)
    if result is not out:
        out.copy_(result)
