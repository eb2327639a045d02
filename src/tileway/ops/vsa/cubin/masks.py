"""Launchers of the kernels that choose, pack and transpose masks."""

from __future__ import annotations

from ctypes import Structure, c_float, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from tileway.ops.block_sparse.bits import WORD, words
from tileway.ops.operands import readable
from tileway.runtime.kernel import LANES, TYPE_NAMES, Rows, kernel

_SIDE, _STEP = 128, 16  # a block's queries and keys, and the keys of one store; see tile_scores.cu
# The words of a row that a warp of each topk kernel keeps in registers. The warps of a block share a longer row.
_HELD, _LONG_HELD = (8, 24, 48, 96), 48


class _Topk(Structure):
    _fields_ = (
        ("scores", c_void_p),
        ("out", c_void_p),
        ("rows", c_int64),
        *((name, c_int) for name in ("length", "pitch", "k", "always", "heads", "queries")),
        *((name, c_int64) for name in ("batch_stride", "head_stride", "query_stride")),
    )


class _Scores(Structure):
    _fields_ = (
        ("q", Rows),
        ("k", Rows),
        ("scores", c_void_p),
        *((name, c_int) for name in ("heads", "queries", "keys", "pitch")),
        ("scale", c_float),
    )


class _Pack(Structure):
    _fields_ = (
        ("mask", c_void_p),
        ("bits", c_void_p),
        *((name, c_int64) for name in ("batch_stride", "head_stride", "row_stride", "column_stride")),
        *((name, c_int) for name in ("batch", "heads", "rows", "columns")),
    )


class _Transpose(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("bits", "transposed", "counts")),
        *((name, c_int) for name in ("masks", "rows", "columns")),
    )


def topk_mask(scores: Tensor, k: int) -> Tensor:
    scores, length = scores.contiguous(), scores.shape[-1]
    mask = scores.new_empty(scores.shape, dtype=torch.bool)
    params = _Topk(scores.data_ptr(), mask.data_ptr(), scores.numel() // length, length, length, min(k, length))
    _launch_topk("bools", scores, params)
    return mask


def choose(q_mean: Tensor, k_mean: Tensor, scale: float, topk: int, always: int, into: Tensor) -> None:
    """`into` is dense along its words and comes filled with ones: words that hold only `always` bits are skipped."""
    q_mean, k_mean = readable(q_mean), readable(k_mean)
    (batch, queries, heads, dim), keys = q_mean.shape, k_mean.shape[1]
    pitch = -(-keys // _STEP) * _STEP
    scores = q_mean.new_empty(batch, heads, queries, pitch, dtype=torch.float32)
    kernel("portable/tiles/scores", f"tile_scores_{TYPE_NAMES[q_mean.dtype]}_{dim}", q_mean.device).launch(
        batch * heads * -(-queries // _SIDE) * -(-keys // _SIDE),
        _Scores(Rows.of(q_mean), Rows.of(k_mean), scores.data_ptr(), heads, queries, keys, pitch, scale),
    )
    rows, k, strides = batch * heads * queries, min(topk, keys), into.stride()[:3]
    params = _Topk(scores.data_ptr(), into.data_ptr(), rows, keys, pitch, k, always, heads, queries, *strides)
    _launch_topk("bits", scores, params)


def _launch_topk(form: str, scores: Tensor, params: _Topk) -> None:
    needed = words(params.always % WORD + params.length)
    size = next((held for held in _HELD if held >= needed), "long")
    function = kernel("portable/tiles/topk", f"topk_{form}_{TYPE_NAMES[scores.dtype]}_{size}", scores.device)
    if size == "long":
        threads = min(-(-needed // _LONG_HELD) * LANES, function.threads)
        function._replace(threads=threads).launch(params.rows, params)
    else:
        function.launch_threads(params.rows * LANES, params)


def pack(mask: Tensor) -> Tensor:
    batch, heads, rows, columns = mask.shape
    bits = mask.new_empty(batch, heads, rows, words(columns), dtype=torch.int32)
    params = _Pack(mask.data_ptr(), bits.data_ptr(), *mask.stride(), batch, heads, rows, columns)
    kernel("portable/block_sparse/mask_bits", "mask_bits", mask.device).launch_threads(
        batch * heads * rows * LANES, params
    )
    return bits


def transpose(bits: Tensor, columns: int) -> tuple[Tensor, Tensor]:
    """Contiguous bit rows `[B, H, rows, words]` as `[B, H, columns, words]`, and how many rows select each column.

    Bits past the last row are zero.
    """
    batch, heads, rows, strips = bits.shape
    transposed, counts = bits.new_empty(batch, heads, columns, words(rows)), bits.new_empty(batch, heads, columns)
    params = _Transpose(bits.data_ptr(), transposed.data_ptr(), counts.data_ptr(), batch * heads, rows, columns)
    kernel("portable/block_sparse/mask_transpose", "mask_transpose", bits.device).launch_threads(
        batch * heads * strips * LANES, params
    )
    return transposed, counts
