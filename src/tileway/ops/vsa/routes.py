"""The routes of each operation, and the calls that they refuse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tileway.ops.block_sparse import choice_kernels
from tileway.ops.block_sparse import routes as engine
from tileway.ops.block_sparse.routes import MAX_TOKENS, Call, facts
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.operands import HALVES, copy_notes, dtype_refusals
from tileway.ops.vsa import arguments, cubin, reference
from tileway.ops.vsa.interface import Steps
from tileway.routing import Implementation, Operation, Route, Stage, register

CASES = "tileway.measure.families.vsa.cases"


def vsa_facts(q: Tensor, tiling: Tiling, *, is_gated: bool, is_masked: bool, precision: str = "full") -> Call:
    call = facts(q, tiling.num_tiles * tiling.volume, precision)
    return call._replace(takes_means=is_gated or not is_masked, takes_topk=not is_masked)


def topk_facts(scores: Tensor) -> Call:
    return Call(scores.dtype, is_too_long=scores.shape[-1] > MAX_TOKENS)


def gate_steps(route: str, device: torch.device) -> Steps:
    """The gate has no operation of its own. It runs on the route of `vsa`, with the kernels beside `block_mean`'s."""
    steps: Steps = BLOCK_MEAN.steps(route.removesuffix("_portable"), device)
    return steps


def _mean_refusals(call: Call) -> list[str]:
    size = [f"head size is {call.dim}, needs a multiple of 8"] if call.dim % 8 else []
    return dtype_refusals(call.dtype) + size + engine.length_refusals(call)


def _topk_refusals(call: Call) -> list[str]:
    if call.takes_topk:  # As a stage of `vsa`, it also multiplies the tile means.
        return engine.refusals(call)
    return dtype_refusals(call.dtype, (*HALVES, torch.float32)) + engine.length_refusals(call)


def _notes(call: Call) -> tuple[str, ...]:
    return call.copies


def _routes(refuses: Callable[[Call], list[str]], *cubins: str) -> tuple[Route[Call], ...]:
    return (
        Route("cubin", Implementation(cubin, refuses, _notes, cubins=cubins)),
        Route("triton", Implementation("tileway.ops.vsa.triton", refuses, _notes, triton=True)),
        Route("reference", Implementation(reference)),
    )


def _describe_vsa(*args: Any, precision: Any = "full", **kwargs: Any) -> tuple[Call, torch.device]:
    a = arguments.vsa(*args, precision=precision, **kwargs)
    call = vsa_facts(a.q, a.tiling, is_gated=a.is_gated, is_masked=a.mask is not None, precision=precision)
    return call._replace(copies=copy_notes(q=a.q, k=a.k, v=a.v, gate=a.gate)), a.q.device


def _describe_attention(*args: Any, precision: Any = "full", **kwargs: Any) -> tuple[Call, torch.device]:
    q, k, v, *_ = arguments.block_sparse_attention(*args, precision=precision, **kwargs)
    return facts(q, max(q.shape[1], k.shape[1]), precision)._replace(copies=copy_notes(q=q, k=k, v=v)), q.device


def _describe_mean(*args: Any, **kwargs: Any) -> tuple[Call, torch.device]:
    x, *_ = arguments.block_mean(*args, **kwargs)
    return facts(x, x.shape[1])._replace(copies=copy_notes(x=x)), x.device


def _describe_topk(*args: Any, **kwargs: Any) -> tuple[Call, torch.device]:
    scores, _ = arguments.topk_mask(*args, **kwargs)
    copies = () if scores.is_contiguous() else ("scores is copied: it is not contiguous",)
    return topk_facts(scores)._replace(copies=copies), scores.device


BLOCK_MEAN = register(
    Operation("block_mean", _routes(_mean_refusals, cubin.MEAN, cubin.MEAN_BACKWARD), _describe_mean, CASES)
)
TOPK_MASK = register(Operation("topk_mask", _routes(_topk_refusals, *choice_kernels.CUBINS), _describe_topk, CASES))
BLOCK_SPARSE_ATTENTION = register(
    Operation("block_sparse_attention", engine.routes(), _describe_attention, CASES, is_tuned=engine.is_tuned)
)
_STAGES: tuple[Stage[Call], ...] = (
    Stage(BLOCK_MEAN, lambda call: call._replace(copies=()) if call.takes_means else None),
    Stage(TOPK_MASK, lambda call: call._replace(copies=()) if call.takes_topk else None),
    Stage(BLOCK_SPARSE_ATTENTION, lambda call: call, fused=True),
)
VSA = register(Operation("vsa", engine.routes(cubin.GATE_BACKWARD), _describe_vsa, CASES, _STAGES, engine.is_tuned))
