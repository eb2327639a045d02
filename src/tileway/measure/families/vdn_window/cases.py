"""What `routes`, `smoke`, `bench` and `tune` know of window attention."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tileway.measure.cases import Benchmark, Cases
from tileway.measure.families.vdn_window import benchmarks, smoke


def _example(dtype: torch.dtype, head_dim: int, seq: int) -> dict[str, Any]:
    x = torch.empty(1, seq, benchmarks.HEADS, head_dim, dtype=dtype, device="meta")
    per_frame = min(seq, benchmarks.GRID[1] * benchmarks.GRID[2])
    return {"q": x, "k": x, "v": x, "grid": (seq // per_frame, 1, per_frame), "prefix": seq % per_frame}


def _tuning(device: torch.device) -> list[Benchmark]:
    """The benchmark, and for a small GPU the same video with two heads."""
    (whole,), prepare = benchmarks.window_attention(device), partial(benchmarks.workload, benchmarks.GRID, 2)
    return [whole, replace(whole, shape=f"{benchmarks.GRID[0]} frames 2 heads", prepare=prepare)]


CASES = {"window_attention": Cases(_example, smoke.WINDOW_ATTENTION, benchmarks.window_attention, tuning=_tuning)}
