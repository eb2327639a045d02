"""The `cubin` route. Attention runs on the block-sparse engine's Hopper schedule, with every tile selected."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from tileway.ops.block_sparse import interface as engine
from tileway.ops.block_sparse import sm90
from tileway.ops.block_sparse.cubin import prepare_backward as prepare_gradients
from tileway.ops.block_sparse.schedule import Entry, Stationary, Streamed
from tileway.ops.block_sparse.sm90 import schedule
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.operands import Output, copy, reader
from tileway.ops.qat.interface import GROUP, Attended, Backward, Qkv, Settings
from tileway.runtime.kernel import TYPE_NAMES, kernel
from tileway.runtime.launch import PER_CALL, Launch, addresses, rows

QUANTIZE, FORWARD = "portable/qat/nvfp4_quantize", "sm90/qat/forward"
DKDV = Entry("sm90/qat/dkdv", "qat_dkdv", schedule.prepare)
ATTENTION_CUBINS = QUANTIZE, FORWARD, sm90.DQ.cubin, DKDV.cubin

KV_TILE = 128


def prepare_quantize(x: Tensor) -> Callable[[Tensor], Tensor]:
    shape = x.shape
    if short := -shape[-1] % GROUP:
        whole_groups = prepare_quantize(torch.nn.functional.pad(x, (0, short)))
        return lambda each: copy(whole_groups(torch.nn.functional.pad(each, (0, short)))[..., :-short])
    _, quantize = _quantizer(_as_rows(x))
    return lambda each: quantize(_as_rows(each)).resize_(shape)  # Autograd would not let the caller write to a view.


def _as_rows(x: Tensor) -> Tensor:
    return x[(None,) * (4 - x.dim())] if x.dim() < 4 else x.flatten(0, -4)


def _quantizer(x: Tensor, *, is_streamed: bool = False) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """A stand-in for the quantised tensor, and what makes it. The forward streams keys padded and interleaved."""
    (x,), read = reader((x,))
    batch, tokens, heads, dim = x.shape
    padded = tokens + (-tokens % KV_TILE if is_streamed else 0)
    new_out, chunks = Output(x, (batch, padded, heads, dim)).new, batch * padded * heads * dim // 8
    function = kernel(QUANTIZE, f"nvfp4_quantize_{TYPE_NAMES[x.dtype]}", x.device)
    sizes = {"chunks": chunks, "tokens": tokens, "padded": padded, "heads": heads, "dim": dim}
    launch = Launch(function, function.blocks(chunks), x=rows(x), out=PER_CALL, interleaves=is_streamed, **sizes)

    def run(each: Tensor) -> Tensor:
        (source,), out = read((each,)), new_out()
        launch(source.data_ptr(), out.data_ptr())
        return out

    return new_out(), run


def prepare_forward(qkv: Qkv, settings: Settings, trains: bool) -> Callable[[Qkv], Attended]:
    q, round_q = _quantizer(qkv[0])
    (k, round_k), (v, round_v) = (_quantizer(x, is_streamed=True) for x in qkv[1:])
    out, per_row = Output(q, q.shape), Output(q, q.shape[:3], torch.float32)
    attend = Entry(FORWARD, "qat_training" if trains else "qat_forward", schedule.prepare).prepare(
        Stationary(_blocks(q), q.shape[2]),
        Streamed(k, v, _blocks(k)),
        q=rows(q),
        out=rows(out.meta),
        high_precision=rows(out.meta if trains else None),
        lse=rows(per_row.meta),
        row_max=rows(per_row.meta),
        scale=abs(settings.scale),
        keys=qkv[1].shape[1],
    )

    def run(each: Qkv) -> Attended:
        q, k, v = round_q(each[0]), round_k(each[1]), round_v(each[2])
        if settings.scale < 0:
            q.neg_()
        result = Attended(out.new(), out.new() if trains else None, per_row.new(), per_row.new())
        attend(k, v, engine.Mask(), None, addresses(q, *result))
        return result

    return run


def prepare_backward(x: Backward, settings: Settings) -> Callable[[Backward], Qkv]:
    (q, round_q), (k, round_k), (v, round_v) = map(_quantizer, x.qkv)
    differentiate = prepare_gradients(
        sm90.DQ,
        DKDV,
        engine.Backward(x.d_out, q, k, v, x.high_precision, x.lse),
        engine.Settings(_blocks(q), _blocks(k), settings.scale),
        x.row_max if settings.dv == "row_max" else x.lse,
    )

    def run(each: Backward) -> Qkv:
        q, k, v = each.qkv
        tensors = engine.Backward(each.d_out, round_q(q), round_k(k), round_v(v), each.high_precision, each.lse)
        return differentiate(tensors, each.row_max if settings.dv == "row_max" else each.lse)

    return run


def _blocks(x: Tensor) -> Tiling:
    return Tiling.blocks(x.shape[1], 64)
