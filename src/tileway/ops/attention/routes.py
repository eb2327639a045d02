"""The operation's routes: those of the block-sparse engine, with the steps and the limit that sparsity adds."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch

from tileway.ops.attention import arguments, cubin, reference
from tileway.ops.attention.interface import Operands, Run, Sparsity, Steps
from tileway.ops.block_sparse import routes as engine
from tileway.ops.block_sparse.slots import GROUP
from tileway.ops.operands import copy_notes
from tileway.routing import Implementation, Operation, Route, register

CASES = "tileway.measure.families.attention.cases"
MAX_SPARSE_TOKENS = 1 << 25

_TRITON: Implementation[Call] = Implementation("tileway.ops.attention.triton")


class Call(NamedTuple):
    """What the routes judge."""

    dense: engine.Call
    is_sparse: bool
    is_too_long_for_sparsity: bool


def facts(call: arguments.Attention, copies: tuple[str, ...] = ()) -> Call:
    """The kernels number the keys of all rows of a key mask in one sequence, each row padded to a pair of groups.

    Regrouped keys have such a row for each sample.
    """
    queries, keys, is_sparse = call.q.shape[1], call.k.shape[1], call.sparsity > 0
    rows = len(call.k) if is_sparse else 1 if call.key_mask is None else len(call.key_mask)
    dense = engine.facts(call.q, max(queries, rows * (keys + -keys % (2 * GROUP))), call.precision)
    return Call(dense._replace(copies=copies), is_sparse, is_sparse and max(queries, keys) > MAX_SPARSE_TOKENS)


def prepare_sparse(route: str, tensors: Operands, sparsity: Sparsity) -> Run:
    """A route's own module has the engine's steps, which the cubin routes also build on here."""
    if route.startswith("cubin"):
        return cubin.prepare_sparse(ATTENTION.steps(route, tensors.q.device), tensors, sparsity)
    steps: Steps = _TRITON.steps() if route == "triton" else reference
    return steps.prepare_sparse(tensors, sparsity)


def _with_sparsity(route: Route[engine.Call]) -> Route[Call]:
    return Route(route.name, *(_extended(each, route.is_fast) for each in route.implementations))


@cache  # Routes that share an implementation still do.
def _extended(base: Implementation[engine.Call], is_fast: bool) -> Implementation[Call]:
    def refuses(call: Call) -> list[str]:
        is_too_long = is_fast and call.is_too_long_for_sparsity
        length = [f"the sequence is longer than {MAX_SPARSE_TOKENS:,} with sparsity"] if is_too_long else []
        return [*base.refuses(call.dense), *length]

    return Implementation(
        base.module, refuses, lambda call: base.notes(call.dense), base.cubins, base.triton, chips=base.chips
    )


def _describe(*args: Any, **kwargs: Any) -> tuple[Call, torch.device]:
    call = arguments.attention(*args, **kwargs)
    return facts(call, copy_notes(q=call.q, k=call.k, v=call.v)), call.q.device


def _is_tuned(call: Call) -> bool:
    """`tune` times dense calls, which say nothing of how quickly a route groups its tokens."""
    return engine.is_tuned(call.dense) and not call.is_sparse


_ROUTES = tuple(map(_with_sparsity, engine.routes(*cubin.CUBINS)))
ATTENTION = register(Operation("attention", _ROUTES, _describe, CASES, is_tuned=_is_tuned))
