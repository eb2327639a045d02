"""The family's torch operators and their gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileway.ops import library, plans
from tileway.ops.qat import arguments, routes
from tileway.ops.qat.interface import Backward, Settings, Steps
from tileway.routing import select_steps

_SETTINGS = "bool causal, float scale, SymInt kv_tile, str dv"


def _plan_quantize(x: Tensor, forced: str) -> plans.Plan:
    steps: Steps = select_steps(routes.NVFP4_FAKE_QUANTIZE, routes.quantize_facts(x), x.device, forced)
    quantize = steps.prepare_quantize(x) if x.numel() else _quantized_shape
    return lambda each: quantize(each[0])


def _quantized_shape(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


nvfp4_fake_quantize = library.Operator(
    "nvfp4_fake_quantize(Tensor x, str forced) -> Tensor", _plan_quantize, _quantized_shape
)
nvfp4_fake_quantize.differentiate(lambda _, d_out: (d_out.contiguous(), None))
call_quantize = nvfp4_fake_quantize.function(lambda x: (arguments.nvfp4_fake_quantize(x),))


def _steps(q: Tensor, k: Tensor, settings: Settings, forced: str) -> Steps:
    steps: Steps = select_steps(routes.QAT_ATTENTION, routes.facts(q, k, settings), q.device, forced)
    return steps


def _plan_attention(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> plans.Plan:
    """The plan gives the fields of `Attended`. An operator cannot return None, so an empty tensor stands for that."""
    *fields, trains, forced = options
    _, settings = library.without_autocast(arguments.qat_attention)(q, k, v, **Settings(*fields)._asdict())
    steps = _steps(q, k, settings, forced)
    if q.numel() == 0 or k.numel() == 0:
        return _attend_to_nothing
    attend = steps.prepare_forward((q, k, v), settings, trains)

    def run(each: plans.Arguments) -> tuple[Tensor, ...]:
        out, high_precision, lse, row_max = attend(each[:3])
        return out, out.new_empty(0) if high_precision is None else high_precision, lse, row_max

    return run


def _attend_to_nothing(each: plans.Arguments) -> tuple[Tensor, ...]:
    out, high_precision, lse, row_max = _attention_shapes(*each)
    return out.zero_(), high_precision.zero_(), lse.fill_(-math.inf), row_max.fill_(-math.inf)


def _attention_shapes(q: Tensor, _k: Tensor, _v: Tensor, *options: Any) -> tuple[Tensor, ...]:
    *_, trains, _ = options
    lse, row_max = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))
    return q.new_empty(q.shape), q.new_empty(q.shape if trains else (0,)), lse, row_max


def _plan_backward(*values: Any) -> plans.Plan:
    (d_out, q, k, v, high_precision, lse, row_max), (*fields, forced) = values[:7], values[7:]
    if q.numel() == 0 or k.numel() == 0:
        return lambda each: tuple(x.new_zeros(x.shape) for x in each[1:4])
    if high_precision.numel() == 0:  # vmap, or a trace made without gradients, hid from the forward that it trains.
        return _with_another_forward
    settings = Settings(*fields)
    tensors = Backward(d_out, (q, k, v), high_precision, lse, row_max)
    differentiate = _steps(q, k, settings, forced).prepare_backward(tensors, settings)
    return lambda each: differentiate(Backward(each[0], each[1:4], *each[4:7]))


def _with_another_forward(each: plans.Arguments) -> Any:
    (d_out, *qkv), (*fields, forced) = each[:4], each[7:]
    _, *saved = qat_attention(*qkv, *fields, True, forced)
    return qat_attention_backward(d_out, *qkv, *saved, *fields, forced)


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


def _checked(q: Any, k: Any, v: Any, *options: Any) -> tuple[Any, ...]:
    causal, scale, kv_tile, dv, return_lse = options
    qkv, settings = arguments.qat_attention(
        q, k, v, causal=causal, scale=scale, kv_tile=kv_tile, dv=dv, return_lse=return_lse
    )
    return *qkv, *settings, plans.trains(*qkv)


qat_attention = library.Operator(
    f"qat_attention(Tensor q, Tensor k, Tensor v, {_SETTINGS}, bool trains, str forced) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    _plan_attention,
    _attention_shapes,
)
qat_attention_backward = library.Operator(
    "qat_attention_backward(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor smooth, Tensor lse, Tensor row_max, "
    f"{_SETTINGS}, str forced) -> (Tensor, Tensor, Tensor)",
    _plan_backward,
    lambda _, q, k, v, *__: tuple(x.new_empty(x.shape) for x in (q, k, v)),
)
qat_attention.differentiate(_attention_gradients, _attention_save, qat_attention_backward)
call_attention = qat_attention.function(_checked)
