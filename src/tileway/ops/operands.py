"""What the fast routes ask of a tensor, and the copies that this forces."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tileway.routing import variables

ALIGNMENT = 16  # bytes: the width of a vector load, and what TMA asks of a base and of each stride
HALVES = (torch.bfloat16, torch.float16)


def copy_reason(x: Tensor) -> str | None:
    """Why the fast routes cannot read this `[batch, seq, heads, dim]` tensor in place."""
    if x.stride(-1) != 1:
        return "its last axis is strided"
    size = x.element_size()
    if not _is_aligned(x):
        return f"its first element is not aligned to {ALIGNMENT} bytes"
    if x.is_contiguous() and x.shape[3] * size % ALIGNMENT == 0 and x.numel() < 1 << 31:  # the usual case, quickly
        return None
    batch, seq, head, _ = (stride if length > 1 else 0 for length, stride in zip(x.shape, x.stride(), strict=True))
    if math.gcd(batch, seq, head) * size % ALIGNMENT:
        return f"a stride is not a multiple of {ALIGNMENT} bytes"
    if batch * x.shape[0] + head * x.shape[2] > math.gcd(batch, head) << 31:
        return "its batch and head strides span more than a 32-bit TMA coordinate"
    return None


def copy_notes(**tensors: object) -> tuple[str, ...]:
    reasons = ((name, copy_reason(x)) for name, x in tensors.items() if isinstance(x, Tensor))
    return tuple(f"{name} is copied: {reason}" for name, reason in reasons if reason)


def readable(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format) if copy_reason(x) else x


def is_dense(x: Tensor) -> bool:
    """Whether a kernel can read a tensor of any shape as one aligned run."""
    return x.is_contiguous() and _is_aligned(x)


def dense(x: Tensor) -> Tensor:
    return x if is_dense(x) else x.clone(memory_format=torch.contiguous_format)


def _is_aligned(x: Tensor) -> bool:
    return not (x.storage_offset() * x.element_size() if x.is_meta else x.data_ptr()) % ALIGNMENT


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums over values of `dtype`."""
    return torch.promote_types(dtype, torch.float32)


def dtype_refusals(dtype: torch.dtype, accepted: tuple[torch.dtype, ...] = HALVES) -> list[str]:
    names = " or ".join(str(each).removeprefix("torch.") for each in accepted)
    return [] if dtype in accepted else [f"dtype is {str(dtype).removeprefix('torch.')}, needs {names}"]


def bounded(name: str, indices: Tensor, low: int, high: int) -> Tensor:
    """`indices` as contiguous int32, out-of-range values still out of range. Raises where a check costs no sync."""
    if indices.device.type == "cpu" or variables.check():
        outside = indices[(indices < low) | (indices > high)]
        if outside.numel():
            raise ValueError(f"{name} must lie in [{low}, {high}], got {outside[0].item()}")
    if indices.dtype != torch.int32:
        indices = indices.clamp(low - 1, high + 1).to(torch.int32)
    return indices.contiguous()
