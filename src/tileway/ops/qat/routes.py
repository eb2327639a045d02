"""The routes of each operation, and the calls that they refuse."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileway.ops.operands import copy_notes, dtype_refusals
from tileway.ops.qat import arguments, cubin, reference, switches
from tileway.ops.qat.interface import GROUP, Settings
from tileway.routing import Implementation, Operation, Route, register

MAX_TOKENS = 1 << 27
MAX_AXIS = (1 << 31) - GROUP  # the quantisers round a 32-bit size up to whole groups
TRITON_DIMS = (16, 32, 64, 128, 256)
CASES = "tileway.measure.families.qat.cases"


class Call(NamedTuple):
    """What the routes of this family judge."""

    dtype: torch.dtype
    dim: int = 0
    q_len: int = 0
    k_len: int = 0
    causal: bool = False
    kv_tile: int = 0
    has_huge_axis: bool = False
    # Filled for `explain` alone: no route refuses over a copy. Triton's quantiser reads any strides of four axes.
    copies: tuple[str, ...] = ()
    cubin_copies: tuple[str, ...] = ()


def facts(q: Tensor, k: Tensor, settings: Settings) -> Call:
    return Call(q.dtype, q.shape[3], q.shape[1], k.shape[1], settings.causal, settings.kv_tile)


def quantize_facts(x: Tensor) -> Call:
    return Call(x.dtype, has_huge_axis=max(x.shape) > MAX_AXIS)


def _length_refusals(call: Call) -> list[str]:
    return [f"the sequence is longer than {MAX_TOKENS:,}"] if max(call.q_len, call.k_len) > MAX_TOKENS else []


def _causal_refusals(call: Call) -> list[str]:
    return ["the call is causal, needs causal=False"] if call.causal else []


def _untuned(call: Call) -> list[str]:
    """How a call differs from the one that video models train with."""
    size = [] if call.dim == 128 else [f"head size is {call.dim}, needs 128"]
    tile = [] if call.kv_tile == 128 else [f"kv_tile is {call.kv_tile}, needs 128"]
    return dtype_refusals(call.dtype, (torch.bfloat16,)) + size + tile


def _cubin_refusals(call: Call) -> list[str]:
    return _untuned(call) + _causal_refusals(call) + _length_refusals(call)


def _triton_refusals(call: Call) -> list[str]:
    size = [] if call.dim in TRITON_DIMS else [f"head size is {call.dim}, needs 16, 32, 64, 128 or 256"]
    return dtype_refusals(call.dtype) + size + _length_refusals(call)


def _long_refusals(call: Call) -> list[str]:
    switched = [f"{name} switches it off" for name in switches.long_route_off()]
    return _triton_refusals(call) + _causal_refusals(call) + switched


def _long_declines(call: Call) -> list[str]:
    if switches.is_long(call.q_len, call.k_len):
        return _untuned(call)
    lengths = f"the lengths are {call.q_len} and {call.k_len}, needs equal lengths of at least {switches.LONG}"
    return [*_untuned(call), lengths]


def _quantize_refusals(call: Call) -> list[str]:
    return dtype_refusals(call.dtype) + ([f"an axis is longer than {MAX_AXIS:,}"] if call.has_huge_axis else [])


def _copies(call: Call) -> tuple[str, ...]:
    return call.copies


def _cubin_copies(call: Call) -> tuple[str, ...]:
    return call.copies or call.cubin_copies


def _triton_notes(call: Call) -> tuple[str, ...]:
    is_wide = switches.wide_backward(call.q_len, call.k_len, call.dim, call.dtype, call.causal)
    return (f"the backward takes {'64x128' if is_wide else '64x64'} tiles",)


def _describe_quantize(*args: Any, **kwargs: Any) -> tuple[Call, torch.device]:
    x = arguments.nvfp4_fake_quantize(*args, **kwargs)
    call = quantize_facts(x)
    try:
        rows = x.detach().view(math.prod(x.shape[:-3]), *(1, 1, *x.shape)[-3:])
    except RuntimeError:
        return call._replace(copies=("x is copied: its leading axes cannot be merged into one",)), x.device
    ragged = (f"x is copied: its last axis is not a multiple of {GROUP}",) if x.shape[-1] % GROUP else ()
    return call._replace(cubin_copies=ragged or copy_notes(x=rows)), x.device


def _describe_attention(*args: Any, **kwargs: Any) -> tuple[Call, torch.device]:
    (q, k, v), settings = arguments.qat_attention(*args, **kwargs)
    return facts(q, k, settings)._replace(cubin_copies=copy_notes(q=q, k=k, v=v)), q.device


_TRITON = "tileway.ops.qat.triton"
_QUANTIZE_ROUTES: tuple[Route[Call], ...] = (
    Route("cubin", Implementation(cubin, _quantize_refusals, _cubin_copies, cubins=(cubin.QUANTIZE,))),
    Route("triton", Implementation(_TRITON, _quantize_refusals, _copies, triton=True)),
    Route("reference", Implementation(reference)),
)
_LONG = Implementation(f"{_TRITON}_long", _long_refusals, _triton_notes, triton=True, declines=_long_declines)
_ATTENTION_ROUTES: tuple[Route[Call], ...] = (
    Route("cubin", Implementation(cubin, _cubin_refusals, _cubin_copies, cubins=cubin.ATTENTION_CUBINS)),
    Route("triton_long", _LONG),
    Route("triton", Implementation(_TRITON, _triton_refusals, _triton_notes, triton=True)),
    Route("reference", Implementation(reference)),
)

NVFP4_FAKE_QUANTIZE = register(Operation("nvfp4_fake_quantize", _QUANTIZE_ROUTES, _describe_quantize, CASES))
QAT_ATTENTION = register(Operation("qat_attention", _ATTENTION_ROUTES, _describe_attention, CASES))
