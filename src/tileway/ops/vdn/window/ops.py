"""The `tileway::window_attention` operator and its backward, over the steps of block-sparse attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileway.ops import library
from tileway.ops.vdn.window import arguments, routes
from tileway.ops.vdn.window.pattern import Video, pattern
from tileway.ops.vsa.interface import Attended, Backend, backend
from tileway.routing import select


def _plan(q: Tensor, settings: Sequence[Any]) -> tuple[Backend, Video, float]:
    *fields, scale, forced = settings
    video = Video(*fields)
    return backend(select(routes.WINDOW_ATTENTION, routes.facts(q, video), q.device, forced).route), video, scale


def _forward(q: Tensor, k: Tensor, v: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    steps, video, scale = _plan(q, settings)
    arguments.operator(q, k, v, video)
    return steps.attend((q, k, v), pattern(video, q.device), scale)[:2] if q.numel() else _shapes(q)


def _shapes(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)


def _backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, *settings: Any
) -> tuple[Tensor, ...]:
    if q.numel() == 0:
        return _gradient_shapes(d_out)
    steps, video, scale = _plan(q, settings)
    return steps.attend_backward(d_out, (q, k, v), Attended(out, lse), pattern(video, q.device), scale)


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


_SETTINGS = (
    "SymInt prefix, SymInt frames, SymInt per_frame, SymInt chunk, SymInt radius, str anchors, float scale, str forced"
)
window_attention = library.define(
    f"window_attention(Tensor q, Tensor k, Tensor v, {_SETTINGS}) -> (Tensor, Tensor)", _forward, _shapes
)
window_attention_backward = library.define(
    f"window_attention_backward(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, {_SETTINGS}) "
    "-> (Tensor, Tensor, Tensor)",
    _backward,
    _gradient_shapes,
)
library.differentiate(window_attention, _save, _gradients, window_attention_backward)
