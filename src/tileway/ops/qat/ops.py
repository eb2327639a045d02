"""The family's torch operators and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileway.ops import library
from tileway.ops.qat import arguments, routes
from tileway.ops.qat.interface import Backend, Settings, backend
from tileway.routing import select

_SETTINGS = "bool causal, float scale, SymInt kv_tile, str dv"

_recheck = library.without_autocast(arguments.qat_attention)


def _quantize(x: Tensor, forced: str) -> Tensor:
    steps = backend(select(routes.NVFP4_FAKE_QUANTIZE, routes.quantize_facts(x), x.device, forced).route)
    return steps.quantize(x) if x.numel() else x.new_empty(x.shape)


nvfp4_fake_quantize = library.define(
    "nvfp4_fake_quantize(Tensor x, str forced) -> Tensor", _quantize, lambda x, _: x.new_empty(x.shape)
)
torch.library.register_autograd(nvfp4_fake_quantize, lambda _, d_out: (d_out.contiguous(), None))


def _steps(q: Tensor, k: Tensor, settings: Settings, forced: str) -> Backend:
    return backend(select(routes.QAT_ATTENTION, routes.facts(q, k, settings), q.device, forced).route)


def _attention(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, ...]:
    """The fields of `Attended`. An operator cannot return None, so an empty tensor stands for an absent O'."""
    *fields, trains, forced = options
    _, settings = _recheck(q, k, v, **Settings(*fields)._asdict())  # for a traced graph
    steps = _steps(q, k, settings, forced)
    if q.numel() == 0 or k.numel() == 0:
        out, unrounded, lse, row_max = _attention_shapes(q, k, v, *options)
        return out.zero_(), unrounded.zero_(), lse.fill_(-math.inf), row_max.fill_(-math.inf)
    out, high_precision, lse, row_max = steps.attend((q, k, v), settings, trains)
    return out, q.new_empty(0) if high_precision is None else high_precision, lse, row_max


def _attention_shapes(q: Tensor, _k: Tensor, _v: Tensor, *options: Any) -> tuple[Tensor, ...]:
    *_, trains, _ = options
    lse, row_max = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))
    return q.new_empty(q.shape), q.new_empty(q.shape if trains else (0,)), lse, row_max


def _attention_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, high_precision: Tensor, lse: Tensor, row_max: Tensor, *options: Any
) -> tuple[Tensor, ...]:
    if q.numel() == 0 or k.numel() == 0:
        return tuple(x.new_zeros(x.shape) for x in (q, k, v))
    *fields, forced = options
    settings = Settings(*fields)
    if high_precision.numel() == 0:  # vmap, or a trace made without gradients, hid from the forward that it trains
        _, high_precision, lse, row_max = _attention(q, k, v, *fields, True, forced)
    return _steps(q, k, settings, forced).attend_backward(d_out, (q, k, v), high_precision, lse, row_max, settings)


def _attention_save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    # The backward quantises q, k and v again, so that no rounded copy of them is kept.
    q, k, v, *ctx.settings, _, ctx.forced = inputs
    ctx.save_for_backward(q, k, v, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _attention_gradients(ctx: Any, d_out: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    options = (None,) * (len(ctx.settings) + 2)
    if d_out is None:
        return None, None, None, *options
    return *qat_attention_backward(d_out, *ctx.saved_tensors, *ctx.settings, ctx.forced), *options


qat_attention = library.define(
    f"qat_attention(Tensor q, Tensor k, Tensor v, {_SETTINGS}, bool trains, str forced) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _attention,
    _attention_shapes,
)
qat_attention_backward = library.define(
    "qat_attention_backward(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor smooth, Tensor lse, Tensor row_max, "
    f"{_SETTINGS}, str forced) -> (Tensor, Tensor, Tensor)",
    _attention_backward,
    lambda _, q, k, v, *__: tuple(x.new_empty(x.shape) for x in (q, k, v)),
)
library.differentiate(qat_attention, _attention_save, _attention_gradients, qat_attention_backward)
