"""The routes of each operation, and the calls that they refuse."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileway.ops.operands import copy_notes, dtype_refusals
from tileway.ops.vdn.branch import arguments, reference
from tileway.ops.vdn.branch.interface import Steps
from tileway.ops.vdn.heads import dim_refusals
from tileway.routing import Implementation, Operation, Route, register, select_steps

MAX_TOKENS = 1 << 27  # of one sample: a token's number is 32-bit, with room to spare
CASES = "tileway.measure.families.vdn_branch.cases"


class Call(NamedTuple):
    """What the routes of both operations judge."""

    dtype: torch.dtype
    dim: int
    is_too_long: bool
    copies: tuple[str, ...] = ()  # filled for `explain` alone: no route refuses over a copy


def steps(operation: Operation[Call], k: Tensor, forced: str) -> Steps:
    """The steps of the route that serves a call with these keys."""
    selected: Steps = select_steps(operation, _facts(k), k.device, forced)
    return selected


def _facts(k: Tensor) -> Call:
    return Call(k.dtype, k.shape[3], k.shape[1] > MAX_TOKENS)


def _refusals(call: Call) -> list[str]:
    length = [f"the sequence is longer than {MAX_TOKENS:,}"] if call.is_too_long else []
    return dtype_refusals(call.dtype) + dim_refusals(call.dim) + length


def _copies(call: Call) -> tuple[str, ...]:
    return call.copies


def _describe_branch(*args: Any, **kwargs: Any) -> tuple[Call, torch.device]:
    x, _ = arguments.linear_branch(*args, **kwargs)
    return _facts(x.k)._replace(copies=copy_notes(q=x.q, k=x.k, v=x.v, gate=x.gate)), x.k.device


def _describe_text(*args: Any, **kwargs: Any) -> tuple[Call, torch.device]:
    k, v, *_ = arguments.text_state(*args, **kwargs)
    return _facts(k)._replace(copies=copy_notes(k=k, v=v)), k.device


_ROUTES: tuple[Route[Call], ...] = (
    Route("triton", Implementation("tileway.ops.vdn.branch.triton", _refusals, _copies, triton=True)),
    Route("reference", Implementation(reference)),
)

LINEAR_BRANCH = register(Operation("linear_branch", _ROUTES, _describe_branch, CASES))
TEXT_STATE = register(Operation("text_state", _ROUTES, _describe_text, CASES))
