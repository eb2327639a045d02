"""The benchmarks of `attention`, and the targets that it is held to on an H100."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

import tileway
from tileway.measure.accuracy import Deviation, against_truth
from tileway.measure.cases import Benchmark, Mode, Workload, bar_and_goal
from tileway.measure.dense import CUDNN
from tileway.measure.families.attention import oracle
from tileway.measure.families.attention.peers import peers
from tileway.measure.families.vsa.benchmarks import INT8_MEMORY_TARGETS
from tileway.measure.families.vsa.shapes import SMALL, WAN_1_3B, WAN_14B, WRONG, Shape
from tileway.measure.site import has_targets

MODES = (Mode.FORWARD, Mode.INT8)
SAMPLED_ROWS = 256
TARGETS = [
    *bar_and_goal("cubin", Mode.FORWARD, 1.08, 1.2, (CUDNN.name,)),
    *bar_and_goal("cubin", Mode.INT8, 1.42, 1.7, (CUDNN.name,)),
    *INT8_MEMORY_TARGETS,
]


def attention(device: torch.device) -> list[Benchmark]:
    """Self-attention over all the tokens of a video."""
    shapes = (WAN_1_3B, WAN_14B) if device.type == "cuda" else (SMALL,)
    targets = TARGETS if has_targets(device) else []
    return [
        Benchmark(shape.name, "independent", partial(_workload, shape), peers(device), MODES, targets)
        for shape in shapes
    ]


def _workload(shape: Shape, device: torch.device) -> Workload:
    tokens = math.prod(shape.grid)
    q, k, v = (shape.noise(tokens, device) for _ in range(3))
    rows = torch.linspace(0, tokens - 1, SAMPLED_ROWS, device=device).long()
    truth = oracle.attention(q[:, rows, -1:].double(), k[:, :, -1:].double(), v[:, :, -1:].double())

    def check(out: Tensor) -> Deviation:
        return against_truth("out", out[:, rows, -1:], truth, WRONG)

    return Workload({"q": q, "k": k, "v": v}, tileway.attention, check, flops=4.0 * q.numel() * tokens)
