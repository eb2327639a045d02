"""The `cubin` route. Attention runs on the block-sparse kernels' schedule, with every tile selected."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_float, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from tileway.ops.block_sparse.sm90 import attention
from tileway.ops.block_sparse.sm90.schedule import Still, Streamed, launch
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.operands import readable
from tileway.ops.qat.interface import GROUP, Attended, Settings
from tileway.ops.vsa import interface as sparse
from tileway.runtime.kernel import TYPE_NAMES, Rows, kernel

KV_TILE = 128


class Quantize(ctypes.Structure):
    """Mirrors `Params` in nvfp4_quantize.cu."""

    _fields_ = (
        *(("x", Rows), ("out", c_void_p), ("chunks", c_int64)),
        *((name, c_int) for name in ("tokens", "padded", "heads", "dim", "interleaves")),
    )


class Forward(ctypes.Structure):
    """Mirrors `Params` in qat_forward.cu."""

    _fields_ = (
        *((name, Rows) for name in ("q", "out", "high_precision", "lse", "row_max")),
        *(("scale", c_float), ("keys", c_int)),
    )


def quantize(x: Tensor) -> Tensor:
    if short := -x.shape[-1] % GROUP:
        return quantize(torch.nn.functional.pad(x, (0, short)))[..., :-short].clone(
            memory_format=torch.contiguous_format
        )
    rows = x[(None,) * (4 - x.dim())] if x.dim() < 4 else x.flatten(0, -4)
    return _quantized(rows).resize_(x.shape)  # not a view, or autograd would not let the caller write to it


def _quantized(x: Tensor, *, for_forward: bool = False) -> Tensor:
    """`for_forward` pads the keys to whole tiles and interleaves them."""
    x = readable(x)
    batch, tokens, heads, dim = x.shape
    padded = tokens + (-tokens % KV_TILE if for_forward else 0)
    out = x.new_empty(batch, padded, heads, dim)
    params = Quantize(Rows.of(x), out.data_ptr(), out.numel() // 8, tokens, padded, heads, dim, for_forward)
    kernel("portable/qat/nvfp4_quantize", f"nvfp4_quantize_{TYPE_NAMES[x.dtype]}", x.device).launch_threads(
        params.chunks, params
    )
    return out


def attend(qkv: Sequence[Tensor], settings: Settings, trains: bool) -> Attended:
    q, (k, v) = _quantized(qkv[0]), (_quantized(x, for_forward=True) for x in qkv[1:])
    if settings.scale < 0:
        q.neg_()
    lse, row_max = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))
    result = Attended(torch.empty_like(q), torch.empty_like(q) if trains else None, lse, row_max)
    params = Forward(*map(Rows.of, (q, *result)), abs(settings.scale), qkv[1].shape[1])
    name = "qat_training" if trains else "qat_forward"
    launch("sm90/qat/forward", Still(_blocks(q), None), Streamed(k, v, _blocks(k)), params, name)
    return result


def attend_backward(
    d_out: Tensor, qkv: Sequence[Tensor], high_precision: Tensor, lse: Tensor, row_max: Tensor, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = map(_quantized, qkv)
    pattern, result = sparse.Pattern(_blocks(q), _blocks(k)), sparse.Attended(high_precision, lse)
    unit = row_max if settings.dv == "row_max" else lse
    return attention.attend_backward(d_out, (q, k, v), result, pattern, settings.scale, row_max=unit)


def _blocks(x: Tensor) -> Tiling:
    return Tiling.blocks(x.shape[1], 64)
