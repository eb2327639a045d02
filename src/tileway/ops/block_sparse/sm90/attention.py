"""Launchers of the Hopper attention kernels."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int, c_void_p

import torch
from torch import Tensor

from tileway.ops.block_sparse import tables
from tileway.ops.block_sparse.slots import slots
from tileway.ops.block_sparse.sm90.schedule import Still, Streamed, launch
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.operands import readable
from tileway.ops.vsa.cubin import masks
from tileway.ops.vsa.interface import Attended, Gated, Pattern
from tileway.runtime.constants import on_device
from tileway.runtime.kernel import Rows, address


class Forward(ctypes.Structure):
    """Mirrors `Params` in sparse_forward.cu."""

    _fields_ = (
        *((name, Rows) for name in ("q", "out", "lse", "gate", "coarse", "bare")),
        ("scale", c_float),
        ("gate_number", c_float),
        ("is_bare_fp32", c_int),
    )


class Gradient(ctypes.Structure):
    """Mirrors `Gradient` in sparse_gradients.cuh."""

    _fields_ = (("rows", Rows), ("means", Rows), ("counts", c_void_p))


class QueryGradient(ctypes.Structure):
    """Mirrors `Params` in sparse_dq.cu."""

    _fields_ = (
        *((name, Rows) for name in ("q", "d_out", "out", "lse", "row_max")),
        ("dq", Gradient),
        ("stats", c_void_p),
        ("scale", c_float),
    )


class KeyGradients(ctypes.Structure):
    """Mirrors `Params` in sparse_key_gradients.cuh."""

    _fields_ = (
        *(("k", Rows), ("v", Rows), ("dk", Gradient), ("dv", Gradient)),
        *(("sizes", c_void_p), ("volume", c_int), ("scale", c_float)),
    )


def attend(
    qkv: Sequence[Tensor], pattern: Pattern, scale: float, gated: Gated | None = None, bare: torch.dtype | None = None
) -> Attended:
    q, k, v = map(readable, qkv)
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
    sparse = None if bare is None else q.new_empty(q.shape, dtype=bare)
    gate, coarse = gated or (0.0, None)
    gate_rows, gate_number = (readable(gate), 0.0) if isinstance(gate, Tensor) else (None, gate)
    rows = map(Rows.of, (q, out, lse, gate_rows, coarse, sparse))
    params = Forward(*rows, scale, gate_number, bare == torch.float32)
    still = _longest_first(pattern.queries, pattern.bits, pattern.counts)
    launch("sm90/block_sparse/forward", still, Streamed(k, v, pattern.keys, pattern.sizes), params, "sparse_forward")
    return Attended(out, lse, sparse)


def attend_backward(
    d_out: Tensor,
    qkv: Sequence[Tensor],
    result: Attended,
    pattern: Pattern,
    scale: float,
    d_means: Sequence[Tensor] | None = None,
    *,
    row_max: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """With `row_max`, dv takes the weights relative to it, quantised to 4 bits."""
    d_out, out, q, k, v = map(readable, (d_out, result.out, *qkv))
    queries, keys, bits, sizes, _ = pattern
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    counts = tables.members(keys, q.device).counts if d_means else None
    for_q, for_k, for_v = (
        Gradient(Rows.of(grad), Rows.of(d_mean), address(counts))
        for grad, d_mean in zip((dq, dk, dv), d_means or (None, None, None), strict=True)
    )
    length = tables.groups(queries, q.device).tokens.numel()
    stats = q.new_empty(q.shape[0], q.shape[2], length, 2 if row_max is None else 4, dtype=torch.float32)

    first = QueryGradient(*map(Rows.of, (q, d_out, out, result.lse, row_max)), for_q, address(stats), scale)
    launch(
        "sm90/block_sparse/dq",
        _longest_first(queries, bits, pattern.counts),
        Streamed(k, v, keys, sizes),
        first,
        "sparse_dq",
    )
    second = KeyGradients(Rows.of(k), Rows.of(v), for_k, for_v, address(sizes), keys.volume, scale)
    cubin, name = ("sm90/block_sparse/dkdv", "sparse_dkdv") if row_max is None else ("sm90/qat/dkdv", "qat_dkdv")
    # Key tiles differ widely in how many queries chose them.
    by_key = Still(keys, None) if bits is None else _longest_first(keys, *masks.transpose(bits, keys.num_tiles))
    launch(cubin, by_key, Streamed(q, d_out, queries, stats=stats), second, name)
    return dq, dk, dv


def _longest_first(tiling: Tiling, bits: Tensor | None, counts: Tensor | None) -> Still:
    """Orders the groups by their rows' `counts`, if these are known, so that no long one is left to run alone.

    This also pairs groups of like length. The sort is stable, which keeps the parts of a large tile together.
    """
    if counts is None:
        return Still(tiling, bits)
    tiles, is_first = on_device(counts.device, _distinct_tiles, tiling)
    lengths = (counts.index_select(2, tiles).view(*counts.shape[:2], -1, 4) * is_first).sum(3, dtype=torch.int32)
    return Still(tiling, bits, lengths.argsort(stable=True, descending=True).int())


def _distinct_tiles(tiling: Tiling) -> tuple[Tensor, Tensor]:
    """Each quarter's tile, and whether it is the first of that tile in its group."""
    tiles = slots(tiling).tiles
    before = torch.nn.functional.pad(tiles[:, :-1], (1, 0), value=-1)
    return tiles.clamp(min=0).flatten(), ((tiles >= 0) & (tiles != before)).int()
