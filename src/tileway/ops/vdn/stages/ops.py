"""The torch operators of the four stages that work on tokens, and the plans that both they and eager calls run.

Each stage allocates its results and hands views of them to a route. With None for the route it only allocates.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tileway.ops import library, shortcut
from tileway.ops.operands import wide
from tileway.ops.vdn.stages import arguments, routes
from tileway.ops.vdn.stages.interface import Backend, backend
from tileway.routing import Operation, forced, select


def _conv(
    steps: Backend | None, x: Tensor, weight: Tensor, heads: int, dim: int, l2norm: bool, frame_major: bool
) -> Tensor:
    frames, per_frame, _ = x.shape
    out = x.new_empty((frames, heads, per_frame, dim) if frame_major else (frames * per_frame, heads, dim))
    if steps is not None:
        shape = frames, per_frame, heads, dim
        steps.temporal_conv_act(x.view(shape), weight, l2norm, out.transpose(1, 2) if frame_major else out.view(shape))
    return out


def _silu(steps: Backend | None, tokens: Tensor, l2norm: bool, per_frame: int | None) -> Tensor:
    count, heads, dim = tokens.shape
    out = tokens.new_empty(tokens.shape if per_frame is None else (count // per_frame, heads, per_frame, dim))
    if steps is not None:
        rows = out[None] if per_frame is None else out.transpose(1, 2)
        steps.silu_l2norm(tokens.view(rows.shape), l2norm, rows)
    return out


def _prep(
    steps: Backend | None, key: Tensor, value: Tensor, beta: Tensor, frames: int, per_frame: int
) -> tuple[Tensor, ...]:
    _, heads, dim = key.shape
    dtypes = key.dtype, wide(key.dtype), wide(key.dtype), key.dtype
    outs = tuple(key.new_empty((frames, heads, per_frame, dim), dtype=dtype) for dtype in dtypes)
    if steps is not None:
        shape, rows = (frames, per_frame, heads, dim), tuple(out.transpose(1, 2) for out in outs)
        steps.frame_stats_prep(key.view(shape), value.view(shape), beta.view(shape[:3]), rows)
    return outs


def _epilogue(steps: Backend | None, readout: Tensor, weight: Tensor, gate: Tensor, eps: float) -> Tensor:
    frames, heads, per_frame, dim = readout.shape
    out = readout.new_empty((frames * per_frame, heads * dim))
    if steps is not None:
        shape = frames, per_frame, heads, dim
        steps.linear_epilogue(readout.transpose(1, 2), weight, gate.view(shape), eps, out.view(shape))
    return out


def _define(
    operation: Operation[routes.Call], schema: str, check: Callable[..., tuple[Any, ...]], stage: Callable[..., Any]
) -> Callable[..., Any]:
    """Registers the operator, and returns the public function's body. A stage's tensors come before its numbers."""

    def planner(overrides: str, *values: Any) -> shortcut.Plan:
        checked = check(*values)
        numbers = tuple(each for each in checked if not isinstance(each, Tensor))
        tensors, (call, device) = len(checked) - len(numbers), operation.describe(*checked)
        route = select(operation, call, device, overrides).route
        steps = backend(route) if checked[0].numel() else None
        return lambda each: stage(steps, *each[:tensors], *numbers)

    def shapes(*values: Any) -> Any:
        return stage(None, *values[:-1])

    operator = library.define(operation.name + schema, shortcut.operator(planner), shapes)
    return shortcut.eager(planner, lambda *values: operator(*check(*values), forced()))


temporal_conv_act = _define(
    routes.TEMPORAL_CONV_ACT,
    "(Tensor x, Tensor weight, SymInt heads, SymInt head_dim, bool l2norm, bool frame_major, str forced) -> Tensor",
    arguments.temporal_conv_act,
    _conv,
)
silu_l2norm = _define(
    routes.SILU_L2NORM,
    "(Tensor tokens, bool l2norm, SymInt? per_frame, str forced) -> Tensor",
    arguments.silu_l2norm,
    _silu,
)
frame_stats_prep = _define(
    routes.FRAME_STATS_PREP,
    "(Tensor key, Tensor value, Tensor beta, SymInt frames, SymInt per_frame, str forced) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    arguments.frame_stats_prep,
    _prep,
)
linear_epilogue = _define(
    routes.LINEAR_EPILOGUE,
    "(Tensor readout, Tensor weight, Tensor gate, float eps, str forced) -> Tensor",
    arguments.linear_epilogue,
    _epilogue,
)
