"""What `routes`, `smoke`, `bench` and `tune` know of the linear branch."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tileway.measure.cases import Benchmark, Cases
from tileway.measure.families.vdn_branch import benchmarks, smoke
from tileway.measure.families.vdn_branch.shapes import CONVS, H3

META = torch.device("meta")


def _linear_branch(dtype: torch.dtype, head_dim: int, seq: int) -> dict[str, Any]:
    """As many of H3's frames as fit, or one row of tokens."""
    _, height, width = H3.grid
    grid = (seq // (height * width), height, width) if seq >= height * width else (1, 1, seq)
    inputs = replace(H3, grid=grid, head_dim=head_dim, dtype=dtype).inputs(META)
    return {"grid": grid} | {name: x for name, x in inputs.items() if name not in CONVS}


def _text_state(dtype: torch.dtype, head_dim: int, seq: int) -> dict[str, Any]:
    return replace(H3, head_dim=head_dim, dtype=dtype).prompt(seq, META)


def _tuning(device: torch.device) -> list[Benchmark]:
    """The forward's benchmark, and for a small GPU the same video with two heads."""
    whole, narrow = benchmarks.linear_branch(device)[0], replace(H3, name="H3, 2 heads", heads=2)
    return [whole, replace(whole, shape=narrow.name, prepare=partial(benchmarks.workload, narrow))]


CASES = {
    "linear_branch": Cases(_linear_branch, smoke.LINEAR_BRANCH, benchmarks.linear_branch, tuning=_tuning),
    "text_state": Cases(_text_state, smoke.TEXT_STATE, benchmarks.text_state),
}
