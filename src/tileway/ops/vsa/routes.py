"""The routes of each operation, and the calls that they refuse."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.operands import HALVES, copy_notes, dtype_refusals
from tileway.ops.vsa import arguments
from tileway.routing import Operation, Route, Stage, register

MAX_TOKENS = 1 << 27  # padding included: slots and tokens are 32-bit, with room to spare
CASES = "tileway.measure.families.vsa.cases"


class Call(NamedTuple):
    """What the routes of this family judge."""

    dtype: torch.dtype
    dim: int = 0
    is_too_long: bool = False
    takes_means: bool = False
    takes_topk: bool = False
    copies: tuple[str, ...] = ()  # filled for `explain` alone: no route refuses over a copy


def facts(x: Tensor, tokens: int) -> Call:
    return Call(x.dtype, x.shape[-1], tokens > MAX_TOKENS)


def vsa_facts(q: Tensor, tiling: Tiling, *, is_gated: bool, is_masked: bool) -> Call:
    return facts(q, tiling.num_tiles * tiling.volume)._replace(
        takes_means=is_gated or not is_masked, takes_topk=not is_masked
    )


def topk_facts(scores: Tensor) -> Call:
    return Call(scores.dtype, is_too_long=scores.shape[-1] > MAX_TOKENS)


def _length_refusals(call: Call) -> list[str]:
    return [f"the sequence is longer than {MAX_TOKENS:,} with its padding"] if call.is_too_long else []


def attention_refusals(call: Call) -> list[str]:
    size = [] if call.dim in (64, 128) else [f"head size is {call.dim}, needs 64 or 128"]
    return dtype_refusals(call.dtype) + size + _length_refusals(call)


def _mean_refusals(call: Call) -> list[str]:
    size = [f"head size is {call.dim}, needs a multiple of 8"] if call.dim % 8 else []
    return dtype_refusals(call.dtype) + size + _length_refusals(call)


def _topk_refusals(call: Call) -> list[str]:
    if call.takes_topk:  # as a stage of `vsa`, it also multiplies the tile means
        return attention_refusals(call)
    return dtype_refusals(call.dtype, (*HALVES, torch.float32)) + _length_refusals(call)


def routes(refuses: Callable[[Call], list[str]], *cubins: str) -> tuple[Route[Call], ...]:
    def notes(call: Call) -> tuple[str, ...]:
        return call.copies

    return (
        Route("cubin", refuses, notes, cubins=cubins),
        Route("triton", refuses, notes, triton=True),
        Route("reference"),
    )


def _describe_vsa(*args: Any, **kwargs: Any) -> tuple[Call, torch.device]:
    a = arguments.vsa(*args, **kwargs)
    is_gated = a.gate is not None or a.gate_number != 0
    call = vsa_facts(a.q, Tiling(a.grid, a.tile, a.prefix), is_gated=is_gated, is_masked=a.mask is not None)
    return call._replace(copies=copy_notes(q=a.q, k=a.k, v=a.v, gate=a.gate)), a.q.device


def _describe_attention(*args: Any, **kwargs: Any) -> tuple[Call, torch.device]:
    q, k, v, *_ = arguments.block_sparse_attention(*args, **kwargs)
    return facts(q, max(q.shape[1], k.shape[1]))._replace(copies=copy_notes(q=q, k=k, v=v)), q.device


def _describe_mean(*args: Any, **kwargs: Any) -> tuple[Call, torch.device]:
    x, *_ = arguments.block_mean(*args, **kwargs)
    return facts(x, x.shape[1])._replace(copies=copy_notes(x=x)), x.device


def _describe_topk(*args: Any, **kwargs: Any) -> tuple[Call, torch.device]:
    scores, _ = arguments.topk_mask(*args, **kwargs)
    copies = () if scores.is_contiguous() else ("scores is copied: it is not contiguous",)
    return topk_facts(scores)._replace(copies=copies), scores.device


ATTENTION_CUBINS = (
    *(f"portable/block_sparse/{name}" for name in ("mask_bits", "mask_transpose")),
    *(f"sm90/block_sparse/{name}" for name in ("select", "forward", "dq", "dkdv")),
)

BLOCK_MEAN = register(
    Operation(
        "block_mean",
        routes(_mean_refusals, "portable/tiles/mean", "portable/tiles/mean_backward"),
        _describe_mean,
        CASES,
    )
)
TOPK_MASK = register(
    Operation(
        "topk_mask", routes(_topk_refusals, "portable/tiles/topk", "portable/tiles/scores"), _describe_topk, CASES
    )
)
BLOCK_SPARSE_ATTENTION = register(
    Operation("block_sparse_attention", routes(attention_refusals, *ATTENTION_CUBINS), _describe_attention, CASES)
)
VSA = register(
    Operation(
        "vsa",
        routes(attention_refusals, *ATTENTION_CUBINS, "portable/tiles/gate_backward"),
        _describe_vsa,
        CASES,
        stages=(
            Stage(BLOCK_MEAN, lambda call: call._replace(copies=()) if call.takes_means else None),
            Stage(TOPK_MASK, lambda call: call._replace(copies=()) if call.takes_topk else None),
            Stage(BLOCK_SPARSE_ATTENTION, lambda call: call, fused=True),
        ),
    )
)
