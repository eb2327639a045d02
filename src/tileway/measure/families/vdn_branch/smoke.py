"""The linear branch's smoke checks: small, ragged, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileway.measure.accuracy import Deviation, against_limits
from tileway.measure.cases import Check
from tileway.measure.families.vdn_branch import oracle
from tileway.measure.families.vdn_branch.shapes import CONVS, Shape, with_convs
from tileway.ops.vdn.branch import api

OUT_LIMIT, GRADIENT_LIMIT = 0.015, 0.03  # These are relative L2 errors against float64.
PROMPT = 77

FULL = Shape("bfloat16, head size 128, convs and text state", (9, 7, 10), heads=2, batch=2)
BARE = Shape("float16, head size 64, bare", (6, 7, 10), heads=2, head_dim=64, dtype=torch.float16)


def judged(ours: Callable[..., Tensor], truth: Callable[..., Tensor], inputs: Mapping[str, Tensor]) -> list[Deviation]:
    """The output and every gradient against their limits."""
    return against_limits(ours, truth, inputs, {"out": OUT_LIMIT} | {f"d{name}": GRADIENT_LIMIT for name in inputs})


def _linear_branch(shape: Shape, without: tuple[str, ...], device: torch.device, **options: Any) -> list[Deviation]:
    inputs = {name: x for name, x in shape.inputs(device).items() if name not in without}
    ours, truth = (partial(with_convs, each.linear_branch, grid=shape.grid, **options) for each in (api, oracle))
    return judged(ours, truth, inputs)


def _text_state(shape: Shape, device: torch.device) -> list[Deviation]:
    return judged(api.text_state, oracle.text_state, shape.prompt(PROMPT, device))


LINEAR_BRANCH = [
    Check(FULL.name, partial(_linear_branch, FULL, (), chunk=2)),
    Check(BARE.name, partial(_linear_branch, BARE, (*CONVS, "text_state"), chunk=0, anchors="none")),
]
TEXT_STATE = [Check("bfloat16, head size 128", partial(_text_state, FULL))]
