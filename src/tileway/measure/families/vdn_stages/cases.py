"""What `routes`, `smoke`, `bench` and `tune` know of the stages."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tileway.measure.cases import Benchmark, Cases
from tileway.measure.families.vdn_stages import benchmarks, shapes, smoke
from tileway.measure.families.vdn_stages.shapes import H3
from tileway.ops.vdn import stages


def _example(stage: str, dtype: torch.dtype, head_dim: int, seq: int) -> dict[str, Any]:
    """The benchmarks' frames, and as many of them as hold `seq` tokens."""
    shape = replace(H3, frames=-(-seq // H3.per_frame), dim=head_dim, dtype=dtype)
    arguments: dict[str, Any] = getattr(shapes, stage)(shape, torch.device("meta"))
    return arguments


def _tuning(stage: str, device: torch.device) -> list[Benchmark]:
    """The dense benchmark, and for a small GPU the same video with two heads. The gather's states fit any GPU."""
    whole, narrow = benchmarks.of(stage, device)[0], replace(H3, heads=2)
    if stage == "gather_linear_state":
        return [whole]
    return [whole, replace(whole, shape=str(narrow), prepare=partial(benchmarks.on_tokens, stage, narrow))]


CASES = {
    stage: Cases(
        partial(_example, stage), smoke.of(stage), partial(benchmarks.of, stage), tuning=partial(_tuning, stage)
    )
    for stage in stages.__all__
}
