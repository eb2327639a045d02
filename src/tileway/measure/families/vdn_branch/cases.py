"""What the `routes`, `smoke` and `bench` commands know of the linear branch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from tileway.measure.cases import Cases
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


CASES = {
    "linear_branch": Cases(_linear_branch, smoke.LINEAR_BRANCH, benchmarks.linear_branch),
    "text_state": Cases(_text_state, smoke.TEXT_STATE, benchmarks.text_state),
}
