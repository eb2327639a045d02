"""The family's torch operators, and the plans that both they and eager calls run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor

from tileway.ops import plans, writers
from tileway.ops.draft import arguments, reference, routes
from tileway.ops.draft.interface import Attention, Markov, Steps
from tileway.ops.operands import Output
from tileway.routing import select_steps
from tileway.runtime import tracing
from tileway.runtime.torch_compat import increment_version

T = TypeVar("T", Attention, Markov)


def _with_out(tensors: T) -> T:
    """Both operations' results are like their first tensor, and `out` is their last."""
    out: Tensor | None = tensors.out
    *inputs, _ = tensors  # Torch 2.8 can trace neither a named tuple's `_replace` nor a slice of one.
    values: list[Any] = [*inputs, tensors[0].new_empty(tensors[0].shape) if out is None else out]
    return type(tensors)(*values)


def _plan(tensors: T, run: Callable[[T], None], check: Callable[[T], None]) -> plans.Plan:
    kind = type(tensors)
    inputs: int = len(tensors) - 1
    new_out, is_checked = Output(tensors.out, tensors.out.shape).new, plans.checks_values(tensors.out.device)

    def call(values: plans.Arguments) -> Tensor:
        out: Tensor | None = values[inputs]
        if out is None:
            out = new_out()
        else:
            increment_version((out,))
        each = tuple.__new__(kind, (*values[:inputs], out))
        if is_checked:
            check(each)
        run(each)
        return out

    return call


def _plan_attention(*values: Any) -> plans.Plan:
    tensors, scale = arguments.draft_attention(*values[:-1])
    tensors = _with_out(tensors)
    steps: Steps = select_steps(routes.DRAFT_ATTENTION, routes.facts(tensors), tensors.q.device, values[-1])
    prepare = steps.prepare_attention if tensors.out.numel() else reference.prepare_attention
    return _plan(tensors, prepare(tensors, scale), arguments.attention_indices)


def _plan_markov(*values: Any) -> plans.Plan:
    tensors = _with_out(arguments.markov_logits(*values[:-1]))
    steps: Steps = select_steps(routes.MARKOV_LOGITS, routes.markov_facts(tensors), tensors.base.device, values[-1])
    prepare = steps.prepare_markov if tensors.out.numel() else reference.prepare_markov
    return _plan(tensors, prepare(tensors), arguments.markov_indices)


def _define(name: str, schema: str, planner: plans.Planner) -> Any:
    run = plans.Plans(planner, is_brief=True).run

    def returning_nothing(*values: Any) -> None:
        run(*values)

    return writers.define(name, schema, returning_nothing)


def _dispatch_attention(*values: Any) -> Tensor:
    tensors, scale = arguments.draft_attention(*values[:-1])
    tensors = _with_out(tensors)
    tracing.guard_offsets(tensors.out)
    draft_attention(*tensors, scale, values[-1])
    return tensors.out


def _dispatch_markov(*values: Any) -> Tensor:
    tensors = _with_out(arguments.markov_logits(*values[:-1]))
    tracing.guard_offsets(tensors.out)
    markov_logits(*tensors, values[-1])
    return tensors.out


draft_attention = _define(
    "draft_attention",
    "Tensor q, Tensor ring, Tensor positions, Tensor slots, Tensor lo, Tensor last, Tensor block, "
    "Tensor sinks, Tensor(a!) out, float scale, str forced",
    _plan_attention,
)
markov_logits = _define(
    "markov_logits", "Tensor base, Tensor prev, Tensor embed, Tensor weight, Tensor(a!) out, str forced", _plan_markov
)
call_attention = plans.eager(plans.Plans(_plan_attention, is_brief=True), _dispatch_attention)
call_markov = plans.eager(plans.Plans(_plan_markov, is_brief=True), _dispatch_markov)
