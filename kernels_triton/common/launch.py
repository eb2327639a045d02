"""The host's side of every Triton kernel."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

Strided = tuple[Tensor, int, int, int]
KINDS = ("absent", "int32", "int64", "float32", "bfloat16", "float16", "float64")


class Schedule(NamedTuple):
    """How an attention kernel runs its main loop."""

    step: int  # how many tokens one iteration gathers
    warps: int
    stages: int  # an index and the row that it names share the pipeline, so 2n + 1 stages fetch n steps ahead


def cdiv(length: int, size: int) -> int:
    return -(-length // size)


def strided(x: Tensor) -> Strided:
    """Packs a `[batch, seq, heads, dim]` tensor with aligned rows as `rows.py` reads it.

    Triton specialises an integer on being 1 or a multiple of 16. Strides in bytes are always the latter, so one
    compilation serves every layout.
    """
    size = x.element_size()
    batch, seq, head, _ = (step * size if length > 1 else 0 for length, step in zip(x.shape, x.stride(), strict=True))
    return x, batch, seq, head


def steps(x: Tensor) -> tuple[int, ...]:
    """Strides in elements, for kernels that read any layout. An axis of length 1 does not make a variant of its own."""
    *outer, last = zip(x.shape, x.stride(), strict=True)
    return *(step if length > 1 else 0 for length, step in outer), last[1] if last[0] > 1 else 1


def form(x: Tensor | None) -> int:
    """Packs the type of `x` and the stride of its last axis, in bytes, as `scalars.py` reads them."""
    if x is None:
        return 0
    step = steps(x)[-1] if x.dim() else 0
    return step * x.element_size() << 3 | KINDS.index(str(x.dtype).removeprefix("torch."))


def launch(kernel: Any, device: torch.device, programs: int, *args: object, **options: object) -> None:
    """Runs the kernel on the current stream of `device`, which need not be the current device."""
    options.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns that it will stop being the default
    if device.type == "cuda":
        with torch.cuda.device(device):
            kernel[(programs,)](*args, **options)
    else:  # Triton's interpreter
        kernel[(programs,)](*args, **options)
