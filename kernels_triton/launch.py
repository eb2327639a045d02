"""The host's side of every Triton kernel."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

Strided = tuple[Tensor, int, int, int]


class Schedule(NamedTuple):
    """How an attention kernel runs its main loop."""

    step: int  # tokens gathered at a time
    warps: int
    stages: int  # shared between the list and the rows that it names: 2n + 1 stages fetch n steps ahead


def strided(x: Tensor) -> Strided:
    """A `[batch, seq, heads, dim]` tensor with aligned rows, as `rows.py` reads it.

    Triton specialises an integer on being 1 or a multiple of 16. Strides in bytes are always the latter, so one
    compilation serves every layout.
    """
    size = x.element_size()
    batch, seq, head, _ = (step * size if length > 1 else 0 for length, step in zip(x.shape, x.stride(), strict=True))
    return x, batch, seq, head


def launch(kernel: Any, device: torch.device, programs: int, *args: object, **options: object) -> None:
    """Run on the current stream of `device`, which need not be the current device."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            kernel[(programs,)](*args, **options)
    else:  # Triton's interpreter
        kernel[(programs,)](*args, **options)
