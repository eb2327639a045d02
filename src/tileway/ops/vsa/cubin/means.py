"""Launchers of the kernels that sum over a tile or spread over it."""

from __future__ import annotations

from collections.abc import Sequence
from ctypes import Structure, c_float, c_int, c_int64, c_void_p

from torch import Tensor

from tileway.ops.block_sparse import tables
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.operands import readable
from tileway.ops.vsa.interface import Gated
from tileway.runtime.kernel import TYPE_NAMES, Rows, kernel

_COLUMN, _TURNS = 8, 4  # values in a column and threads that share it; see tile_columns.cuh


class _Tiles(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("tokens", "counts", "sizes")),
        ("columns", c_int64),
        *((name, c_int) for name in ("tiles", "volume", "heads", "dim")),
    )


class _Mean(Structure):
    _fields_ = (("tiles", _Tiles), ("xs", Rows * 3), ("means", c_void_p), ("batch", c_int))


class _MeanBackward(Structure):
    _fields_ = (("tiles", _Tiles), ("d_mean", Rows), ("dx", Rows))


class _GateBackward(Structure):
    _fields_ = (
        ("tiles", _Tiles),
        *((name, Rows) for name in ("d_out", "gate", "d_gate")),
        ("coarse", c_void_p),
        ("d_coarse", c_void_p),
        ("gate_number", c_float),
    )


def tile_mean(xs: Sequence[Tensor], tiling: Tiling, sizes: Tensor | None) -> Tensor:
    xs = [readable(x) for x in xs]
    batch, _, heads, dim = xs[0].shape
    means = xs[0].new_empty(len(xs), batch, tiling.num_tiles, heads, dim)
    params = _Mean(xs=tuple(map(Rows.of, xs)), means=means.data_ptr(), batch=batch)
    _launch("tile_mean", params, means, tiling, sizes)
    return means


def tile_mean_backward(d_mean: Tensor, tiling: Tiling, sizes: Tensor | None) -> Tensor:
    d_mean = readable(d_mean)
    batch, _, heads, dim = d_mean.shape
    dx = d_mean.new_empty(batch, tiling.num_tokens, heads, dim)
    _launch("tile_mean_backward", _MeanBackward(d_mean=Rows.of(d_mean), dx=Rows.of(dx)), d_mean, tiling, sizes)
    return dx


def gate_backward(d_out: Tensor, gated: Gated, tiling: Tiling, wanted: bool) -> tuple[Tensor, Tensor | None]:
    d_out = readable(d_out)
    gate, number = (readable(gated.gate), 0.0) if isinstance(gated.gate, Tensor) else (None, gated.gate)
    d_coarse, d_gate = d_out.new_empty(gated.coarse.shape), d_out.new_empty(d_out.shape) if wanted else None
    params = _GateBackward(
        d_out=Rows.of(d_out),
        gate=Rows.of(gate),
        d_gate=Rows.of(d_gate),
        coarse=gated.coarse.data_ptr(),
        d_coarse=d_coarse.data_ptr(),
        gate_number=number,
    )
    _launch("gate_backward", params, d_coarse, tiling, None)
    return d_coarse, d_gate


def _launch(cubin: str, params: Structure, per_tile: Tensor, tiling: Tiling, sizes: Tensor | None) -> None:
    """Fill in `params.tiles` and run over the columns of `per_tile`, which is `[…, tiles, H, D]`."""
    device, columns = per_tile.device, per_tile.numel() // _COLUMN
    tokens, counts = tables.members(tiling, device)
    addresses = tokens.data_ptr(), counts.data_ptr(), (counts if sizes is None else sizes).data_ptr()
    params.tiles = _Tiles(*addresses, columns, *tokens.shape, *per_tile.shape[-2:])
    kernel(
        f"portable/tiles/{cubin.removeprefix('tile_')}", f"{cubin}_{TYPE_NAMES[per_tile.dtype]}", device
    ).launch_threads(columns * _TURNS, params)
