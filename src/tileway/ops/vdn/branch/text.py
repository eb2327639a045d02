"""The `tileway::text_state` operator and its backward. A prompt is short, so the backward works it out again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tileway.ops import library
from tileway.ops.operands import wide
from tileway.ops.vdn.branch import arguments, routes
from tileway.ops.vdn.branch.interface import Backend, Transitions

SHARE = 0.5  # Both scans start from this state, and a token reads their sum.


def _features(steps: Backend, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return steps.features(k, None, _grid(k), True), steps.features(v, None, _grid(v), False)


def _grid(x: Tensor) -> tuple[int, int, int]:
    return 1, 1, x.shape[1]


def _forward(k: Tensor, v: Tensor, beta: Tensor, rule: str, forced: str) -> Tensor:
    arguments.text_operator(k, v, beta)
    steps = routes.steps(routes.TEXT_STATE, k, forced)
    if k.numel() == 0:
        return _shape(k).zero_()
    return steps.transitions(*_features(steps, k, v), beta, 1, rule).write[:, 0] * SHARE


def _shape(k: Tensor, *_: object) -> Tensor:
    batch, _length, heads, dim = k.shape
    return k.new_empty(batch, heads, dim, dim, dtype=wide(k.dtype))


def _backward(k: Tensor, v: Tensor, beta: Tensor, rule: str, forced: str, d_state: Tensor) -> tuple[Tensor, ...]:
    dk, dv, d_beta = _gradient_shapes(k, v, beta)
    if k.numel() > 0:
        steps = routes.steps(routes.TEXT_STATE, k, forced)
        features, d_write = _features(steps, k, v), (d_state * SHARE).contiguous()[:, None]
        d, result = Transitions(torch.zeros_like(d_write), d_write), steps.transitions(*features, beta, 1, rule)
        dk_features, dv_features = steps.transitions_backward(d, result, *features, beta, rule, d_beta)
        steps.features_backward(dk_features, k, None, _grid(k), True, dk)
        steps.features_backward(dv_features, v, None, _grid(v), False, dv)
    return dk, dv, d_beta


def _gradient_shapes(*args: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in args[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.settings = inputs[3:]


def _gradients(ctx: Any, d_state: Tensor) -> tuple[Tensor | None, ...]:
    return *text_state_backward(*ctx.saved_tensors, *ctx.settings, d_state), None, None


_PROMPT = "Tensor k, Tensor v, Tensor beta, str rule, str forced"
text_state = library.define(f"text_state({_PROMPT}) -> Tensor", _forward, _shape)
text_state_backward = library.define(
    f"text_state_backward({_PROMPT}, Tensor d_state) -> (Tensor, Tensor, Tensor)", _backward, _gradient_shapes
)
library.differentiate(text_state, _save, _gradients, text_state_backward)
