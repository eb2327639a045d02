"""The `cubin` route's launcher of merge_attention.cu."""

from __future__ import annotations

from ctypes import Structure, c_int, c_int64, c_void_p

import torch
from torch import Tensor

from tileway.ops.operands import ALIGNMENT, copy_reason
from tileway.runtime.kernel import TYPE_NAMES, address, kernel
from tileway.runtime.replay import Scalars, Strides

CHUNK = 8  # channels to a thread


class Params(Structure):
    """Mirrors `Params` in merge_attention.cu."""

    _fields_ = (
        *((name, c_void_p) for name in ("outs", "lses", "sinks", "out", "lse")),
        *((name, Strides) for name in ("out_strides", "lse_strides")),
        *((name, c_int64) for name in ("out_part", "lse_part", "threads")),
        ("sink_type", Scalars),
        *((name, c_int) for name in ("parts", "tokens", "heads", "chunks")),
    )


def reason_to_copy(outs: Tensor) -> str | None:
    """Why the kernel cannot read these parts in place."""
    if len(outs) > 1 and outs.stride(0) % CHUNK:
        return f"the stride between its parts is not a multiple of {ALIGNMENT} bytes"
    return copy_reason(outs[0]) if len(outs) else None


def merge(outs: Tensor, lses: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    parts, batch, tokens, heads, dim = outs.shape
    if reason_to_copy(outs):
        outs = outs.clone(memory_format=torch.contiguous_format)
    lses = lses.float()
    out, lse = outs.new_empty(batch, tokens, heads, dim), lses.new_empty(batch, tokens, heads)
    if threads := out.numel() // CHUNK:
        params = Params(
            *map(address, (outs, lses, sinks, out, lse)), Strides(*outs.stride()[1:4]), Strides(*lses.stride()[1:]),
            outs.stride(0), lses.stride(0), threads, Scalars.of(sinks), parts, tokens, heads, dim // CHUNK,
        )  # fmt: skip
        name = f"merge_attention_{TYPE_NAMES[outs.dtype]}"
        kernel("portable/decode/merge_attention", name, outs.device).launch_threads(threads, params)
    return out, lse
