"""A step under `enable_attention`, with INT8 and the same sparsity in every layer."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tileway
from tileway.integrations.diffusers import AttentionHandle, enable_attention
from tileway.integrations.diffusers.any_model.interception import layer_of
from tileway.integrations.diffusers.any_model.state import Layer
from tileway.integrations.takeover import Call
from tileway.measure.accuracy import INT8_ON_HARD_INPUTS, Deviation, against_truth
from tileway.measure.cases import Benchmark, Mode, Workload, bar_and_goal
from tileway.measure.families.attention import oracle
from tileway.measure.families.attention.sparse import SAMPLED_ROWS, sample
from tileway.measure.site import has_targets
from tileway.measure.suites.diffusers import models
from tileway.measure.suites.diffusers.models import Config

# The bar and the goal of the speed over the dense model's, by model, whether both are compiled, and sparsity.
SPEEDS: dict[tuple[Config, bool, float], tuple[float, float]] = {
    (models.WAN_1_3B, False, 0.0): (1.15, 1.25),
    (models.WAN_1_3B, False, 0.8): (1.55, 1.7),
    (models.WAN_1_3B, True, 0.8): (1.8, 2.0),
    (models.WAN_14B, False, 0.9): (2.1, 2.3),
    (models.WAN_14B, True, 0.9): (2.4, 2.7),
    (models.HUNYUAN, False, 0.9): (2.1, 2.3),
    (models.HUNYUAN, True, 0.9): (2.4, 2.7),
}
MEMORY = 1.15, 1.0  # the bar and the goal of the peak memory over the dense model's
SMALL = ((models.SMALL_WAN, False, 0.0), (models.SMALL_WAN, False, 0.8), (models.SMALL_HUNYUAN, False, 0.8))


def benchmarks(device: torch.device) -> list[Benchmark]:
    """Wan 1.3B at 480p and a few blocks of Wan 14B and HunyuanVideo at 720p on a GPU, and something small on a CPU."""
    if device.type != "cuda":
        return [benchmark(*each) for each in SMALL]
    if not has_targets(device):
        return [benchmark(*each) for each in SPEEDS]
    return [_with_targets(benchmark(*each), speeds) for each, speeds in SPEEDS.items()]


def benchmark(config: Config, is_compiled: bool, sparsity: float) -> Benchmark:
    return Benchmark(
        f"{config.shape.name} {'compiled' if is_compiled else 'eager'}",
        f"sparsity {sparsity:g}",
        partial(_prepare, config, is_compiled, sparsity),
        models.dense_peers(config, is_compiled=is_compiled),
        modes=(Mode.INT8,),
    )


def _with_targets(plain: Benchmark, speeds: tuple[float, float]) -> Benchmark:
    """Speed and memory are each held to the best of the peers."""
    peers = tuple(peer.name for peer in plain.peers)
    memory = [replace(each, memory=True) for each in bar_and_goal("cubin", Mode.INT8, *MEMORY, peers)]
    return replace(plain, targets=(*bar_and_goal("cubin", Mode.INT8, *speeds, peers), *memory))


def _prepare(config: Config, is_compiled: bool, sparsity: float, device: torch.device) -> Workload:
    inputs = config.inputs(device)
    model = models.model_of(config, inputs["timestep"].device, is_compiled=is_compiled)
    handle = enable_attention(model, sparsity=sparsity, dense_layers=(), min_tokens=math.prod(config.shape.grid))

    def call(precision: str = "full", **given: Tensor) -> Tensor:
        handle.precision = precision
        return models.step(model, **given)

    return Workload(inputs, call, partial(_check, config, model, handle, inputs))


def _check(config: Config, model: Any, handle: AttentionHandle, inputs: dict[str, Tensor], out: Tensor) -> Deviation:
    """A step must be finite, every block's attention must reach tileway, and the first one's be right at full size.

    The step's own output is a poor witness: with random weights, attention is a small part of it.
    """
    blocks, deviations = config.blocks(model), []
    first: Any = next(filter(None, map(layer_of, blocks[0].modules())))

    def judged(call: Call, *rest: Any) -> Tensor:
        attended = Layer.attend(first, call, *rest)
        deviations.append(_judged(call, attended, handle, config.suffix))
        return attended

    handle.reset()
    first.attend = judged
    try:
        models.step(model, **inputs)
    finally:
        del first.attend
    taken = sum(row["sparse"] if handle.sparsity else row["tileway"] for row in handle.report())
    if taken != len(blocks):
        return Deviation(f"a step in which {taken} of {len(blocks)} blocks ran on tileway", math.inf, 0.0)
    return deviations[0] if out.isfinite().all() else replace(deviations[0], name="the step", error=math.inf)


def _judged(call: Call, out: Tensor, handle: AttentionHandle, suffix: int) -> Deviation:
    """Some rows of the last head against float64, given the blocks that the route chooses."""
    rows = sample(out.shape[1], SAMPLED_ROWS, out.device)
    head = [x[:, :, -1:].double() for x in (call.q[:, rows], call.k, call.v)]
    if handle.sparsity:
        _, (query, key, mask) = tileway.attention(
            *call[:3],
            key_mask=call.key_mask(),
            precision=handle.precision,
            sparsity=handle.sparsity,
            suffix=suffix,
            return_blocks=True,
        )
        truth = oracle.sparse_attention(head[0], head[1], head[2], (query[:, -1:, rows], key[:, -1:], mask[:, -1:]))
    else:
        truth = oracle.attention(*head, key_mask=call.key_mask())
    return against_truth("the first block's attention", out[:, rows, -1:], truth, INT8_ON_HARD_INPUTS)
