"""The `tileway::window_attention` operator and its backward, on the block-sparse engine."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileway.ops import library, plans
from tileway.ops.block_sparse.interface import Backward, Forward, Settings, Steps
from tileway.ops.vdn.window import arguments, routes
from tileway.ops.vdn.window.pattern import Video, mask_of, tiling_of
from tileway.routing import select_steps


def _parsed(q: Tensor, settings: Sequence[Any]) -> tuple[Steps, Video, float]:
    *fields, scale, forced = settings
    video = Video(*fields)
    return select_steps(routes.WINDOW_ATTENTION, routes.facts(q, video), q.device, forced), video, scale


def _plan_forward(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> plans.Plan:
    steps, video, scale = _parsed(q, settings)
    arguments.operator(q, k, v, video)
    if q.numel() == 0:
        return lambda each: _shapes(*each)
    tiling, device = tiling_of(video), q.device
    attend = steps.prepare_forward(Forward(q, k, v, mask_of(video, device)), Settings(tiling, tiling, scale))
    return lambda each: attend(Forward(each[0], each[1], each[2], mask_of(video, device)))[:2]


def _shapes(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)


def _plan_backward(*values: Any) -> plans.Plan:
    q = values[1]
    if q.numel() == 0:
        return lambda each: _gradient_shapes(*each)
    steps, video, scale = _parsed(q, values[6:])
    tiling, device = tiling_of(video), q.device

    def tensors(each: plans.Arguments) -> Backward:
        return Backward._make((*each[:6], mask_of(video, device), None))

    differentiate = steps.prepare_backward(tensors(values), Settings(tiling, tiling, scale))
    return lambda each: differentiate(tensors(each))


def _gradient_shapes(d_out: Tensor, *_: object) -> tuple[Tensor, ...]:
    return tuple(d_out.new_empty(d_out.shape) for _ in range(3))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    q, k, v, *ctx.settings = inputs
    ctx.save_for_backward(q, k, v, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_out: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    grads = (None,) * 3 if d_out is None else window_attention_backward(d_out, *ctx.saved_tensors, *ctx.settings)
    return *grads, *(None,) * len(ctx.settings)


def _checked(q: Any, k: Any, v: Any, *options: Any) -> tuple[Any, ...]:
    grid, prefix, chunk, radius, anchors, scale = options
    qkv, video, scale = arguments.window_attention(
        q, k, v, grid=grid, prefix=prefix, chunk=chunk, radius=radius, anchors=anchors, scale=scale
    )
    return *qkv, *video, scale


_SETTINGS = (
    "SymInt prefix, SymInt frames, SymInt per_frame, SymInt chunk, SymInt radius, str anchors, float scale, str forced"
)
window_attention = library.Operator(
    f"window_attention(Tensor q, Tensor k, Tensor v, {_SETTINGS}) -> (Tensor, Tensor)",
    _plan_forward,
    _shapes,
)
window_attention_backward = library.Operator(
    f"window_attention_backward(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {_SETTINGS}) "
    "-> (Tensor, Tensor, Tensor)",
    _plan_backward,
    _gradient_shapes,
)
window_attention.differentiate(_gradients, _save, window_attention_backward)
call_attention = window_attention.function(_checked)
