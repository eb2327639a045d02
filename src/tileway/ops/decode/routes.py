"""The routes of each operation, and the calls that they refuse."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileway.ops import validate
from tileway.ops.decode import arguments, cubin, reference
from tileway.ops.decode.interface import MAX_KEYS, Tensors
from tileway.ops.operands import HALVES, dtype_refusals
from tileway.routing import Implementation, Operation, Route, register

DIMS = (*range(8, 257, 8), 512)
MLA = (576, 512)
MAX_ROWS = 1 << 25  # with up to 64 blocks each, they fill a grid
CASES = "tileway.measure.families.decode.cases"


class Call(NamedTuple):
    """What the routes of this family judge. It has no length, so a cache that grows needs no new decision."""

    dtype: torch.dtype
    has_too_many_rows: bool
    dims: tuple[int, int]
    has_too_many_keys: bool = False
    cubin_copies: tuple[str, ...] = ()  # filled for `explain` alone: no route refuses over a copy


def facts(tensors: Tensors) -> Call:
    batch, tokens, heads, dim = tensors.q.shape
    is_long = reference.capacity(tensors) > MAX_KEYS
    return Call(tensors.q.dtype, batch * tokens * heads > MAX_ROWS, (dim, tensors.v.shape[3]), is_long)


def merge_facts(outs: Tensor) -> Call:
    return Call(outs.dtype, outs.shape[1:4].numel() > MAX_ROWS, (outs.shape[4],) * 2)


def _size_refusals(call: Call) -> list[str]:
    reasons = {
        f"batch x tokens x heads is more than {MAX_ROWS:,}": call.has_too_many_rows,
        f"the cache holds more than {MAX_KEYS:,} keys a sequence": call.has_too_many_keys,
    }
    return [reason for reason, applies in reasons.items() if applies]


def _cubin_refusals(call: Call) -> list[str]:
    dim, width = call.dims
    size = [] if dim in DIMS else [f"head size is {dim}, needs a multiple of 8 up to 256, or 512"]
    values = [] if width == dim else [f"v is {width} wide, needs q's {dim}"]
    return dtype_refusals(call.dtype) + size + values + _size_refusals(call)


def _triton_refusals(call: Call) -> list[str]:
    return dtype_refusals(call.dtype) + _size_refusals(call) if call.dims == MLA else _cubin_refusals(call)


def _merge_refusals(call: Call) -> list[str]:
    return dtype_refusals(call.dtype, (*HALVES, torch.float32)) + _size_refusals(call)


def _cubin_merge_refusals(call: Call) -> list[str]:
    dim, chunk = call.dims[0], cubin.MERGE_CHANNELS
    size = [f"head size is {dim}, needs a multiple of {chunk}"] if dim % chunk else []
    return dtype_refusals(call.dtype) + size + _size_refusals(call)


def _cubin_copies(call: Call) -> tuple[str, ...]:
    return call.cubin_copies


def _describe_decode(
    q: Any, k: Any, v: Any, *, k_new: Any = None, v_new: Any = None, **options: Any
) -> tuple[Call, torch.device]:
    with torch.no_grad():
        if k_new is None:
            q, k, v = validate.under_autocast(q, k, v)
        else:
            q, k_new, v_new = validate.under_autocast(q, k_new, v_new)
        tensors, _ = arguments.decode_attention(q, k, v, k_new=k_new, v_new=v_new, **options)
    copies = tuple(f"{name} is copied: {reason}" for name, reason in cubin.copy_reasons(tensors).items())
    return facts(tensors)._replace(cubin_copies=copies), tensors.q.device


def _describe_merge(outs: Any, lses: Any, *, sinks: Any = None) -> tuple[Call, torch.device]:
    with torch.no_grad():
        arguments.merge_attention(outs, lses, sinks)
    reason = cubin.parts_copy_reason(outs)
    copies = (f"outs is copied: {reason}",) if reason else ()
    return merge_facts(outs)._replace(cubin_copies=copies), outs.device


_TRITON = "tileway.ops.decode.triton"
_DECODE_ROUTES: tuple[Route[Call], ...] = (
    Route("cubin", Implementation(cubin, _cubin_refusals, _cubin_copies, cubins=(cubin.ATTENTION,))),
    Route("triton", Implementation(_TRITON, _triton_refusals, triton=True)),
    Route("reference", Implementation(reference)),
)
_MERGE_ROUTES: tuple[Route[Call], ...] = (
    Route("cubin", Implementation(cubin, _cubin_merge_refusals, _cubin_copies, cubins=(cubin.MERGE,))),
    Route("triton", Implementation(_TRITON, _merge_refusals, triton=True)),
    Route("reference", Implementation(reference)),
)

DECODE_ATTENTION = register(Operation("decode_attention", _DECODE_ROUTES, _describe_decode, CASES))
MERGE_ATTENTION = register(Operation("merge_attention", _MERGE_ROUTES, _describe_merge, CASES))
