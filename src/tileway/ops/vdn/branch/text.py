"""The `tileway::text_state` operator and its backward. A prompt is short, so the backward works it out again."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileway.ops import library, plans
from tileway.ops.operands import wide
from tileway.ops.vdn.branch import arguments, routes
from tileway.ops.vdn.branch.interface import Steps, Transitions

SHARE = 0.5  # Both scans start from this state, and a token reads their sum.


def _features(steps: Steps, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    return steps.features(k, None, _grid(k), True), steps.features(v, None, _grid(v), False)


def _grid(x: Tensor) -> tuple[int, int, int]:
    return 1, 1, x.shape[1]


def _plan_forward(k: Tensor, v: Tensor, beta: Tensor, _rule: str, forced: str) -> plans.Plan:
    arguments.text_operator(k, v, beta)
    return partial(_forward, routes.steps(routes.TEXT_STATE, k, forced))


def _forward(steps: Steps, each: plans.Arguments) -> Tensor:
    k, v, beta, rule, _ = each
    if k.numel() == 0:
        return _shape(k).zero_()
    return steps.transitions(*_features(steps, k, v), beta, 1, rule).write[:, 0] * SHARE


def _shape(k: Tensor, *_: object) -> Tensor:
    batch, _length, heads, dim = k.shape
    return k.new_empty(batch, heads, dim, dim, dtype=wide(k.dtype))


def _plan_backward(k: Tensor, _v: Tensor, _beta: Tensor, _rule: str, forced: str, _d_state: Tensor) -> plans.Plan:
    if k.numel() == 0:
        return lambda each: _gradient_shapes(*each)
    return partial(_backward, routes.steps(routes.TEXT_STATE, k, forced))


def _backward(steps: Steps, each: plans.Arguments) -> tuple[Tensor, ...]:
    k, v, beta, rule, _, d_state = each
    dk, dv, d_beta = _gradient_shapes(k, v, beta)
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


def _checked(k: Any, v: Any, beta: Any, rule: Any) -> tuple[Any, ...]:
    return arguments.text_state(k, v, beta, rule=rule)


_PROMPT = "Tensor k, Tensor v, Tensor beta, str rule, str forced"
text_state = library.Operator(f"text_state({_PROMPT}) -> Tensor", _plan_forward, _shape)
text_state_backward = library.Operator(
    f"text_state_backward({_PROMPT}, Tensor d_state) -> (Tensor, Tensor, Tensor)",
    _plan_backward,
    _gradient_shapes,
)
text_state.differentiate(_gradients, _save, text_state_backward)
call_text_state = text_state.function(_checked)
