"""What `routes`, `smoke`, `bench` and `tune` know of `attention`."""

from __future__ import annotations

from typing import Any

import torch

from tileway.measure.cases import Cases
from tileway.measure.families.attention import benchmarks, captured, smoke
from tileway.measure.families.vsa.shapes import WAN_1_3B


def _example(dtype: torch.dtype, head_dim: int, seq: int) -> dict[str, Any]:
    x = torch.empty(1, seq, WAN_1_3B.heads, head_dim, dtype=dtype, device="meta")
    return {"q": x, "k": x, "v": x}


CASES = {"attention": Cases(_example, smoke.ATTENTION, benchmarks.attention, benchmarks.sweep, captured=captured.sweep)}
