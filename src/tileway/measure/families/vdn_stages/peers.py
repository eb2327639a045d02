"""What the stages are timed against: a device copy that moves as many bytes."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from tileway.measure.cases import Peer

COPY = "device copy"


def device_copy(moved: int) -> Peer:
    """It reads half of `moved` bytes, and writes the other half."""
    return Peer(COPY, _copy, yardstick=True, arrange=partial(_buffers, moved // 2))


def _buffers(size: int, **inputs: Tensor) -> dict[str, Tensor]:
    source = torch.randn(size // 2, dtype=torch.bfloat16, device=next(iter(inputs.values())).device)
    return {"source": source, "target": torch.empty_like(source)}


def _copy(source: Tensor, target: Tensor) -> Tensor:
    return target.copy_(source)
