"""The family's torch operators, and the plans that both they and eager calls run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor
from torch._C import _increment_version

from tileway.ops import library, shortcut
from tileway.ops.draft import arguments, routes
from tileway.ops.draft.interface import Attention, Markov, backend
from tileway.routing import forced, select

T = TypeVar("T", Attention, Markov)


def _with_out(tensors: T) -> T:
    """Both operations' results are like their first tensor, and `out` is their last."""
    out: Tensor | None = tensors.out
    *inputs, _ = tensors  # torch 2.8 can trace neither a named tuple's `_replace` nor a slice of one.
    values: list[Any] = [*inputs, tensors[0].new_empty(tensors[0].shape) if out is None else out]
    return type(tensors)(*values)


def _plan(tensors: T, run: Callable[[T], None], check: Callable[[T], None]) -> shortcut.Plan:
    kind = type(tensors)
    inputs: int = len(tensors) - 1
    allocate, is_checked = shortcut.allocator(tensors.out), shortcut.checks_values(tensors.out.device)

    def call(values: tuple[Any, ...]) -> Tensor:
        out: Tensor | None = values[inputs]
        if out is None:
            out = allocate()
        else:
            _increment_version((out,))
        each = tuple.__new__(kind, (*values[:inputs], out))
        if is_checked:
            check(each)
        run(each)
        return out

    return call


def _plan_attention(overrides: str, *values: Any) -> shortcut.Plan:
    tensors, scale = arguments.draft_attention(*values)
    tensors = _with_out(tensors)
    route = select(routes.DRAFT_ATTENTION, routes.facts(tensors), tensors.q.device, overrides).route
    steps = backend(route if tensors.out.numel() else "reference")
    return _plan(tensors, steps.prepare_attention(tensors, scale), arguments.attention_indices)


def _plan_markov(overrides: str, *values: Any) -> shortcut.Plan:
    tensors = _with_out(arguments.markov_logits(*values))
    route = select(routes.MARKOV_LOGITS, routes.markov_facts(tensors), tensors.base.device, overrides).route
    steps = backend(route if tensors.out.numel() else "reference")
    return _plan(tensors, steps.prepare_markov(tensors), arguments.markov_indices)


def _define(schema: str, planner: shortcut.Planner) -> Any:
    run = shortcut.operator(planner)

    def returning_nothing(*values: Any) -> None:
        run(*values)

    return library.define(f"{schema} -> ()", returning_nothing, lambda *_: None)


def _dispatch_attention(*values: Any) -> Tensor:
    tensors, scale = arguments.draft_attention(*values)
    tensors = _with_out(tensors)
    draft_attention(*tensors, scale, forced())
    return tensors.out


def _dispatch_markov(*values: Any) -> Tensor:
    tensors = _with_out(arguments.markov_logits(*values))
    markov_logits(*tensors, forced())
    return tensors.out


draft_attention = _define(
    "draft_attention(Tensor q, Tensor ring, Tensor positions, Tensor slots, Tensor lo, Tensor last, Tensor block, "
    "Tensor sinks, Tensor(a!) out, float scale, str forced)",
    _plan_attention,
)
markov_logits = _define(
    "markov_logits(Tensor base, Tensor prev, Tensor embed, Tensor weight, Tensor(a!) out, str forced)", _plan_markov
)
attention = shortcut.eager(_plan_attention, _dispatch_attention)
markov = shortcut.eager(_plan_markov, _dispatch_markov)
