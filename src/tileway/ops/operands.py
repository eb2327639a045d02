"""What the fast routes ask of a tensor, the copies that this forces, and new tensors for their results."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from tileway.routing import variables
from tileway.runtime import torch_compat

Named = TypeVar("Named")  # a named tuple of tensors

ALIGNMENT = 16  # bytes: the width of a vector load, and what TMA asks of a base and of each stride
HALVES = (torch.bfloat16, torch.float16)


def copy_reason(x: Tensor, alignment: int = ALIGNMENT) -> str | None:
    """Why the fast routes cannot read this `[batch, seq, heads, dim]` tensor in place."""
    if x.stride(-1) != 1:
        return "its last axis is strided"
    size = x.element_size()
    if not _is_aligned(x, alignment):
        return f"its first element is not aligned to {alignment} bytes"
    if x.is_contiguous() and x.shape[3] * size % alignment == 0 and x.numel() < 1 << 31:  # the usual case, quickly
        return None
    batch, seq, head, _ = (stride if length > 1 else 0 for length, stride in zip(x.shape, x.stride(), strict=True))
    if math.gcd(batch, seq, head) * size % alignment:
        return f"a stride is not a multiple of {alignment} bytes"
    if batch * x.shape[0] + head * x.shape[2] > math.gcd(batch, head) << 31:
        return "its batch and head strides span more than a 32-bit TMA coordinate"
    return None


def copy_notes(**tensors: object) -> tuple[str, ...]:
    reasons = ((name, copy_reason(x)) for name, x in tensors.items() if isinstance(x, Tensor))
    return tuple(f"{name} is copied: {reason}" for name, reason in reasons if reason)


def readable(x: Tensor) -> Tensor:
    return copy(x) if copy_reason(x) else x


def copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def reader(
    tensors: Sequence[Tensor | None], needs_copy: Callable[[Tensor], object] = copy_reason
) -> tuple[Sequence[Any], Callable[[Sequence[Any]], Sequence[Any]]]:
    """For a plan: tensors that are laid out as a kernel will see these, and a function that makes a call's so."""
    copied = [x is not None and bool(needs_copy(x)) for x in tensors]
    if not any(copied):
        return tensors, tuple

    def mapped(change: Callable[[Tensor], Tensor], each: Sequence[Any]) -> Sequence[Any]:
        return [change(x) if is_copied else x for x, is_copied in zip(each, copied, strict=True)]

    return mapped(lambda x: x.new_empty(x.shape), tensors), partial(mapped, copy)


class Output:
    """For a plan: a contiguous tensor that each call makes with `new()`. It has the device and dtype of `like`."""

    def __init__(self, like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> None:
        self.new = torch_compat.allocator(tuple(shape), dtype or like.dtype, like.device)
        self.meta = torch.empty(tuple(shape), dtype=dtype or like.dtype, device="meta")


def is_dense(x: Tensor) -> bool:
    """Whether a kernel can read a tensor of any shape as one aligned run."""
    return x.is_contiguous() and _is_aligned(x)


def dense(x: Tensor) -> Tensor:
    return x if is_dense(x) else copy(x)


def _is_aligned(x: Tensor, alignment: int = ALIGNMENT) -> bool:
    return not (x.storage_offset() * x.element_size() if x.is_meta else x.data_ptr()) % alignment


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


def through_copies(
    prepare: Callable[[Named], Callable[[Named], None]],
    tensors: Named,
    copied: Collection[str],
    written: Sequence[str] = ("out",),
) -> Callable[[Named], None]:
    """Prepares a step such that the `copied` tensors go in as contiguous copies. The `written` ones are copied back."""

    def replaced(change: Callable[[Tensor], Tensor], each: Any) -> Any:
        return each._replace(**{name: change(getattr(each, name)) for name in copied})

    step = prepare(replaced(lambda x: x.new_empty(x.shape), tensors))

    def run(each: Any) -> None:
        step(copies := replaced(copy, each))
        for name in written:
            if name in copied:
                getattr(each, name).copy_(getattr(copies, name))

    return run
