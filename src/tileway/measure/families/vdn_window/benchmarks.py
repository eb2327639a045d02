"""The benchmark of window attention, and the targets that it is held to on an H100."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from tileway.measure.accuracy import Deviation, against_truth
from tileway.measure.cases import Benchmark, Mode, Workload, bar_and_goal
from tileway.measure.dense import dense_attention
from tileway.measure.families.vdn_window import oracle, peers
from tileway.measure.families.vsa.oracle import attention
from tileway.measure.site import has_targets
from tileway.ops.vdn.window import api

GRID, HEADS, HEAD_DIM = (102, 24, 42), 14, 128
SMALL = (22, 4, 8)
SAMPLED_ROWS = 64
WRONG = 1e-2  # bf16 errs by about 3e-3.


def window_attention(device: torch.device) -> list[Benchmark]:
    """Chunks of 5 frames, a radius of 1, and both anchors."""
    if device.type != "cuda":
        return [Benchmark("small", "independent", partial(_workload, SMALL, 2), [dense_attention(device)])]
    flex = peers.flex(GRID)
    targets = bar_and_goal("cubin", Mode.FORWARD, 1.35, 1.7, (flex.name,)) if has_targets(device) else ()
    name, modes = f"{GRID[0]} frames {HEADS} heads", (Mode.FORWARD, Mode.TRAINING)
    return [Benchmark(name, "independent", partial(_workload, GRID, HEADS), [flex], modes, targets)]


def _workload(grid: tuple[int, int, int], heads: int, device: torch.device) -> Workload:
    tokens = math.prod(grid)
    q, k, v = (torch.randn(1, tokens, heads, HEAD_DIM, dtype=torch.bfloat16, device=device) for _ in range(3))
    rows = torch.linspace(0, tokens - 1, SAMPLED_ROWS, device=device).long()
    visible = oracle.sees(rows[:, None], torch.arange(tokens, device=device), grid=grid)
    truth, _ = attention(q[:, rows, -1:].double(), k[:, :, -1:].double(), v[:, :, -1:].double(), visible[None, None])

    def check(out: Tensor) -> Deviation:
        return against_truth("out", out[:, rows, -1:], truth, WRONG)

    return Workload({"q": q, "k": k, "v": v}, partial(api.window_attention, grid=grid), check)
