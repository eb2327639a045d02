"""The engine's routes, which every operation on it shares, and the calls that they refuse."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tileway.ops.block_sparse import portable, reference, sm90
from tileway.ops.block_sparse.padding import KERNEL_DIMS, kernel_dim
from tileway.ops.operands import dtype_refusals
from tileway.routing import Implementation, Route

DIMS = range(8, KERNEL_DIMS[-1] + 1, 8)
MAX_TOKENS = 1 << 27  # It includes the padding. Slots and tokens are 32-bit, with room to spare.


class Call(NamedTuple):
    """What the routes judge."""

    dtype: torch.dtype
    dim: int = 0
    is_too_long: bool = False
    allows_int8: bool = False
    takes_means: bool = False  # This and the next say which stages a call of `vsa` runs.
    takes_topk: bool = False
    copies: tuple[str, ...] = ()  # It is filled for `explain` alone: no route refuses over a copy.


def facts(x: Tensor, tokens: int, precision: str = "full") -> Call:
    return Call(x.dtype, x.shape[-1], tokens > MAX_TOKENS, precision == "int8")


def is_tuned(call: Call) -> bool:
    """Only some routes have 8-bit products, so `tune` ranks them all in full precision."""
    return not call.allows_int8


def length_refusals(call: Call) -> list[str]:
    return [f"the sequence is longer than {MAX_TOKENS:,} with its padding"] if call.is_too_long else []


def refusals(call: Call) -> list[str]:
    size = [] if call.dim in DIMS else [f"head size is {call.dim}, needs a multiple of {DIMS.step} up to {DIMS[-1]}"]
    return dtype_refusals(call.dtype) + size + length_refusals(call)


def notes(call: Call) -> tuple[str, ...]:
    if call.dim in KERNEL_DIMS:
        return call.copies
    return *call.copies, f"q, k and v are copied: head size {call.dim} is padded to {kernel_dim(call.dim)}"


def _notes_without_int8(call: Call) -> tuple[str, ...]:
    return ("this route has no 8-bit products, so it computes in full precision",) if call.allows_int8 else ()


def _triton_notes(call: Call) -> tuple[str, ...]:
    return *notes(call), *_notes_without_int8(call)


def routes(*more_cubins: str) -> tuple[Route[Call], ...]:
    """The routes of an operation that runs on the engine, and that may launch further cubins beside it."""
    hopper = Implementation(sm90, refusals, notes, cubins=(*sm90.CUBINS, *more_cubins), chips=((9, 0),))
    anywhere = Implementation(portable, refusals, notes, cubins=(*portable.CUBINS, *more_cubins))
    return (
        Route("cubin", hopper, anywhere),
        Route("cubin_portable", anywhere),
        Route("triton", Implementation("tileway.ops.block_sparse.triton", refusals, _triton_notes, triton=True)),
        Route("reference", Implementation(reference, notes=_notes_without_int8)),
    )
