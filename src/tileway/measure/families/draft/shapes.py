"""Random arguments, for the family's examples, smoke checks and benchmarks."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileway.ops.draft.routes import DIM, RANK, WINDOW


def attention(
    lasts: Sequence[int], tokens: int, heads: int, device: torch.device, dtype: torch.dtype = torch.bfloat16
) -> dict[str, Any]:
    """A request for each of `lasts`, in slots of the opposite order. Each sees all that its ring holds."""
    noise, batch = partial(torch.randn, dtype=dtype, device=device), len(lasts)
    last = torch.tensor(lasts, device=device)
    latest = last.flip(0)[:, None]
    return {
        "q": noise(batch, tokens, heads, DIM),
        "ring": noise(batch, WINDOW, DIM),
        "positions": (latest - (latest - torch.arange(WINDOW, device=device)) % WINDOW).clamp(min=-1),
        "slots": torch.arange(batch, device=device).flip(0),
        "lo": (last - WINDOW + 1).clamp(min=0),
        "last": last,
        "block": noise(batch, tokens, DIM),
        "sinks": torch.randn(heads, device=device),
    }


def markov(batch: int, vocabulary: int, device: torch.device, dtype: torch.dtype = torch.bfloat16) -> dict[str, Tensor]:
    embed, weight = (torch.randn(vocabulary, RANK, dtype=dtype, device=device) for _ in range(2))
    base, prev = torch.randn(batch, vocabulary, device=device), torch.randint(vocabulary, (batch,), device=device)
    return {"base": base, "prev": prev, "embed": embed, "weight": weight}
