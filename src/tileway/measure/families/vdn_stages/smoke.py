"""The stages' smoke checks: a ragged video, read from a fused QKV tensor and from a dense one."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch

from tileway.measure.accuracy import Deviation, against_limits, against_plain, against_truth
from tileway.measure.cases import Check
from tileway.measure.families.vdn_stages import oracle, shapes
from tileway.measure.families.vdn_stages.shapes import Shape
from tileway.ops.vdn.stages import api

FUSED, DENSE = Shape(23, 35, 3, is_fused=True), Shape(2, 131, 2, 32, torch.float16)
GATHER_LIMIT = 1e-5


def _accurate(stage: str, shape: Shape, device: torch.device) -> list[Deviation]:
    tensors, options = shapes.split(getattr(shapes, stage)(shape, device))
    if stage == "temporal_conv_act":
        options["frame_major"] = shape.is_fused
    ours, theirs = (partial(getattr(module, stage), **options) for module in (api, oracle))
    return against_plain(ours, theirs, tensors, backward=False)


def _prep(shape: Shape, device: torch.device) -> list[Deviation]:
    arguments = shapes.frame_stats_prep(shape, device)
    results, truths = api.frame_stats_prep(**arguments), oracle.frame_stats_prep(**arguments)
    names = "k", "fp32 k", "scaled k", "scaled v"
    return [against_truth(*each, 0) for each in zip(names, results, truths, strict=True)]


def _gather(shape: Shape, device: torch.device) -> list[Deviation]:
    tensors, options = shapes.split(shapes.gather_linear_state(replace(shape, dtype=torch.float32), device))
    tensors["alpha"][1, :, ::2] = 0
    ours, theirs = (partial(module.gather_linear_state, **options) for module in (api, oracle))
    return against_limits(ours, theirs, tensors, {"out": GATHER_LIMIT}, backward=False)


def of(stage: str) -> list[Check]:
    """The smoke checks of the public function of this name."""
    run = {"frame_stats_prep": _prep, "gather_linear_state": _gather}.get(stage) or partial(_accurate, stage)
    return [Check(str(shape), partial(run, shape)) for shape in (FUSED, DENSE)]
