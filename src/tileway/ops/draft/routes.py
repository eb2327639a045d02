"""The routes of each operation, and the calls that they refuse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileway.ops import validate
from tileway.ops.draft import arguments, cubin, reference
from tileway.ops.draft.interface import Attention, Markov
from tileway.ops.operands import copy_notes, dtype_refusals
from tileway.routing import Implementation, Operation, Route, register

DIM, WINDOW, MAX_TOKENS, RANK = 512, 128, 8, 256
CASES = "tileway.measure.families.draft.cases"


class Call(NamedTuple):
    """What the routes of this family judge."""

    dtype: torch.dtype
    dim: int
    window: int = 0
    tokens: int = 0
    cubin_copies: tuple[str, ...] = ()  # filled for `explain` alone: no route refuses over a copy


def facts(tensors: Attention) -> Call:
    return Call(tensors.q.dtype, tensors.q.shape[3], tensors.ring.shape[1], tensors.q.shape[1])


def markov_facts(tensors: Markov) -> Call:
    return Call(tensors.embed.dtype, tensors.embed.shape[1])


def _attention_refusals(call: Call) -> list[str]:
    reasons = {
        f"head size is {call.dim}, needs {DIM}": call.dim != DIM,
        f"the ring's window is {call.window}, needs {WINDOW}": call.window != WINDOW,
        f"q has {call.tokens} tokens, needs at most {MAX_TOKENS}": call.tokens > MAX_TOKENS,
    }
    return dtype_refusals(call.dtype) + [reason for reason, applies in reasons.items() if applies]


def _markov_refusals(call: Call) -> list[str]:
    return dtype_refusals(call.dtype) + ([] if call.dim == RANK else [f"the rank is {call.dim}, needs {RANK}"])


def _cubin_copies(call: Call) -> tuple[str, ...]:
    return call.cubin_copies


def _vector_notes(name: str, x: Tensor) -> tuple[str, ...]:
    if x.stride(1) >= 1 << 31:  # the cubin keeps this stride in 32 bits of bytes
        return (f"{name} is copied: its vectors are 4 GiB or more apart",)
    return copy_notes(**{name: x[:, :, None]})


def _describe_attention(
    q: Any, ring: Any, positions: Any, slots: Any, lo: Any, last: Any, block: Any, sinks: Any, **options: Any
) -> tuple[Call, torch.device]:
    with torch.no_grad():
        q, ring, block = validate.autocast(q), validate.autocast(ring), validate.autocast(block)
        tensors, _ = arguments.draft_attention(q, ring, positions, slots, lo, last, block, sinks, **options)
    copies = copy_notes(q=q) + _vector_notes("ring", ring) + _vector_notes("block", block) + copy_notes(out=tensors.out)
    return facts(tensors)._replace(cubin_copies=copies), q.device


def _describe_markov(*args: Any, **kwargs: Any) -> tuple[Call, torch.device]:
    with torch.no_grad():
        tensors = arguments.markov_logits(*args, **kwargs)
    logits = {"base": tensors.base, "out": tensors.out}
    strided = [name for name, x in logits.items() if x is not None and x.shape[1] > 1 and x.stride(1) != 1]
    copies = copy_notes(embed=tensors.embed[None, :, None], weight=tensors.weight[None, :, None])
    copies += tuple(f"{name} is copied: its last axis is strided" for name in strided)
    return markov_facts(tensors)._replace(cubin_copies=copies), tensors.base.device


def _routes(refuses: Callable[[Call], list[str]], name: str) -> tuple[Route[Call], ...]:
    return (
        Route("cubin", Implementation(cubin, refuses, _cubin_copies, cubins=(name,))),
        Route("triton", Implementation("tileway.ops.draft.triton", refuses, triton=True)),
        Route("reference", Implementation(reference)),
    )


DRAFT_ATTENTION = register(
    Operation("draft_attention", _routes(_attention_refusals, cubin.ATTENTION), _describe_attention, CASES)
)
MARKOV_LOGITS = register(Operation("markov_logits", _routes(_markov_refusals, cubin.MARKOV), _describe_markov, CASES))
