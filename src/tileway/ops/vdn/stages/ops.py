"""The torch operators of the stages, and the plans that both they and eager calls run.

Each stage allocates its results, and hands its route views of them and of its inputs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from tileway.ops import library, plans
from tileway.ops.operands import Output, wide
from tileway.ops.vdn.stages import arguments, routes
from tileway.ops.vdn.stages.arguments import Gather
from tileway.ops.vdn.stages.interface import States, Steps, Tensors
from tileway.routing import Operation, select_steps


class _Work(NamedTuple):
    """A stage's results, what makes the views for its step, and the step's settings."""

    results: Any
    views: Callable[[], Tensors]
    settings: tuple[object, ...] = ()


def _conv(x: Tensor, weight: Tensor, heads: int, dim: int, l2norm: bool, frame_major: bool) -> _Work:
    frames, per_frame, _ = x.shape
    shape = frames, per_frame, heads, dim
    out = x.new_empty((frames, heads, per_frame, dim) if frame_major else (frames * per_frame, heads, dim))
    return _Work(
        out, lambda: (x.view(shape), weight, out.transpose(1, 2) if frame_major else out.view(shape)), (l2norm,)
    )


def _silu(tokens: Tensor, l2norm: bool, per_frame: int | None) -> _Work:
    count, heads, dim = tokens.shape
    out = tokens.new_empty(tokens.shape if per_frame is None else (count // per_frame, heads, per_frame, dim))

    def views() -> Tensors:
        rows = out[None] if per_frame is None else out.transpose(1, 2)
        return tokens.view(rows.shape), rows

    return _Work(out, views, (l2norm,))


def _prep(key: Tensor, value: Tensor, beta: Tensor, frames: int, per_frame: int) -> _Work:
    _, heads, dim = key.shape
    shape, dtypes = (frames, per_frame, heads, dim), (key.dtype, wide(key.dtype), wide(key.dtype), key.dtype)
    outs = tuple(key.new_empty((frames, heads, per_frame, dim), dtype=dtype) for dtype in dtypes)

    def views() -> Tensors:
        return key.view(shape), value.view(shape), beta.view(shape[:3]), *(out.transpose(1, 2) for out in outs)

    return _Work(outs, views)


def _epilogue(readout: Tensor, weight: Tensor, gate: Tensor, eps: float) -> _Work:
    frames, heads, per_frame, dim = readout.shape
    shape, out = (frames, per_frame, heads, dim), readout.new_empty((frames * per_frame, heads * dim))
    return _Work(out, lambda: (readout.transpose(1, 2), gate.view(shape), weight, out.view(shape)), (eps,))


def _define(
    operation: Operation[routes.Call], schema: str, check: Callable[..., tuple[Any, ...]], stage: Callable[..., _Work]
) -> Callable[..., Any]:
    """Registers the operator of a stage that works on tokens, and returns the public function's body."""

    def shapes(*values: Any) -> Any:
        return stage(*values[:-1]).results

    def planner(*values: Any) -> plans.Plan:
        check(*values[:-1])
        steps = select_steps(operation, *operation.describe(*values[:-1]), values[-1])
        if values[0].numel() == 0:
            return lambda each: shapes(*each)
        example = stage(*values[:-1])
        step = getattr(steps, f"prepare_{operation.name}")(example.views(), *example.settings)

        def run(each: plans.Arguments) -> Any:
            work = stage(*each[:-1])
            step(work.views())
            return work.results

        return run

    return library.Operator(operation.name + schema, planner, shapes, is_brief=True).function(check)


call_temporal_conv_act = _define(
    routes.TEMPORAL_CONV_ACT,
    "(Tensor x, Tensor weight, SymInt heads, SymInt head_dim, bool l2norm, bool frame_major, str forced) -> Tensor",
    arguments.temporal_conv_act,
    _conv,
)
call_silu_l2norm = _define(
    routes.SILU_L2NORM,
    "(Tensor tokens, bool l2norm, SymInt? per_frame, str forced) -> Tensor",
    arguments.silu_l2norm,
    _silu,
)
call_frame_stats_prep = _define(
    routes.FRAME_STATS_PREP,
    "(Tensor key, Tensor value, Tensor beta, SymInt frames, SymInt per_frame, str forced) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    arguments.frame_stats_prep,
    _prep,
)
call_linear_epilogue = _define(
    routes.LINEAR_EPILOGUE,
    "(Tensor readout, Tensor weight, Tensor gate, float eps, str forced) -> Tensor",
    arguments.linear_epilogue,
    _epilogue,
)


def _gather_shape(*values: Any) -> Tensor:
    gather = Gather(*values[:-1])
    return gather.prefix.new_empty(gather.prefix.shape, dtype=gather.out_dtype)


def _plan_gather(*values: Any) -> plans.Plan:
    gather = Gather(*values[:-1])
    arguments.gather_operator(gather)
    prefix = gather.prefix
    steps: Steps = select_steps(routes.GATHER_LINEAR_STATE, routes.gather_facts(gather), prefix.device, values[-1])
    new_out = Output(prefix, prefix.shape, gather.out_dtype).new
    if prefix.numel() == 0:
        return lambda _: new_out()
    step = steps.prepare_gather_linear_state(States(*gather[:4], new_out()), tuple(gather.ends), gather.is_bridged)

    def run(each: plans.Arguments) -> Tensor:
        step(states := States._make((*each[:4], new_out())))
        return states.out

    return run


def _checked_gather(prefix: Any, suffix: Any, alpha: Any, text_state: Any, *options: Any) -> Gather:
    bounds, bridge, out_dtype = options
    return arguments.gather_linear_state(prefix, suffix, alpha, bounds, bridge, text_state, out_dtype)


gather_linear_state = library.Operator(
    "gather_linear_state(Tensor prefix, Tensor suffix, Tensor alpha, Tensor? text_state, SymInt[] ends, "
    "bool is_bridged, ScalarType out_dtype, str forced) -> Tensor",
    _plan_gather,
    _gather_shape,
)
call_gather_linear_state = gather_linear_state.function(_checked_gather)
