"""What the `routes`, `smoke` and `bench` commands know of window attention."""

from __future__ import annotations

from typing import Any

import torch

from tileway.measure.cases import Cases
from tileway.measure.families.vdn_window import benchmarks, smoke


def _example(dtype: torch.dtype, head_dim: int, seq: int) -> dict[str, Any]:
    x = torch.empty(1, seq, benchmarks.HEADS, head_dim, dtype=dtype, device="meta")
    per_frame = min(seq, benchmarks.GRID[1] * benchmarks.GRID[2])
    return {"q": x, "k": x, "v": x, "grid": (seq // per_frame, 1, per_frame), "prefix": seq % per_frame}


CASES = {"window_attention": Cases(_example, smoke.WINDOW_ATTENTION, benchmarks.window_attention)}
