"""The family's benchmarks, and the targets that `vsa` is held to on an H100."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import tileway
from tileway.measure.accuracy import Deviation, against_truth
from tileway.measure.cases import Benchmark, Contender, Mode, Sweep, Target, Workload
from tileway.ops.vsa import plain
from tileway.ops.vsa.clips import H3, SMALL, WAN_1_3B, WAN_14B, WRONG, Clip, typical_clip
from tileway.ops.vsa.peers import FASTVIDEO_CUDA, FASTVIDEO_TRITON, dense_attention, fastvideo_layers

BOTH_PASSES = (Mode.FORWARD, Mode.TRAINING)
SPARSITIES = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95)


def _targets(forward_bar: float) -> list[Target]:
    fastvideo = (FASTVIDEO_CUDA, FASTVIDEO_TRITON)
    return [
        Target("bar", "cubin", Mode.FORWARD, 1.45, fastvideo),
        Target("bar", "cubin", Mode.FORWARD, forward_bar, fastvideo),
        Target("goal", "cubin", Mode.FORWARD, 2.2, fastvideo),
        Target("bar", "cubin", Mode.FORWARD, 1.6),
        Target("bar", "triton", Mode.FORWARD, 1.15, (FASTVIDEO_TRITON,)),
        Target("bar", "triton", Mode.FORWARD, 1.6),
        Target("bar", "cubin", Mode.TRAINING, 1.6, fastvideo),
        Target("goal", "cubin", Mode.TRAINING, 2.2, fastvideo),
        Target("bar", "cubin", Mode.DETERMINISTIC, 1.35, fastvideo),
        Target("goal", "cubin", Mode.DETERMINISTIC, 1.8, fastvideo),
    ]


TARGETS = {WAN_1_3B: _targets(forward_bar=1.7), WAN_14B: _targets(forward_bar=1.6)}


def vsa(device: torch.device) -> list[Benchmark]:
    """Each clip on independent inputs, which are the harder ones and carry the targets, and on smooth ones."""
    on_gpu = device.type == "cuda"
    targets = TARGETS if on_gpu and "H100" in torch.cuda.get_device_name(device) else {}
    benchmarks = []
    for clip in (WAN_1_3B, WAN_14B, H3) if on_gpu else (SMALL,):
        benchmarks += [
            Benchmark(clip.name, "independent", partial(_vsa, clip, False), tuple(Mode), targets.get(clip, ())),
            Benchmark(clip.name, "smooth", partial(_vsa, clip, True), tuple(Mode)),
        ]
    return benchmarks


def vsa_sweep(device: torch.device) -> Sweep:
    """Time against sparsity, on independent inputs."""
    clip = typical_clip(device)
    points = {
        x: Benchmark(clip.name, f"sparsity {x:g}", partial(_vsa, replace(clip, sparsity=x), False), BOTH_PASSES)
        for x in SPARSITIES
    }
    return Sweep("sparsity", points)


def _vsa(clip: Clip, smooth: bool, device: torch.device) -> Workload:
    inputs = clip.inputs(device, smooth=smooth)
    check = clip.checker(**inputs)
    layers = fastvideo_layers(clip.grid, clip.topk, check, device) if device.type == "cuda" else []
    call = partial(tileway.vsa, grid=clip.grid, sparsity=clip.sparsity)
    return Workload(inputs, call, check, [*layers, dense_attention(device)])


def _block_sparse_attention(clip: Clip, device: torch.device) -> Workload:
    q, k, v = (clip.noise(64 * clip.tiles, device) for _ in range(3))
    mask = plain.topk_mask(torch.rand(1, clip.heads, clip.tiles, clip.tiles, device=device), clip.topk)
    last = q[:, -64:, -1:].double(), k[:, :, -1:].double(), v[:, :, -1:].double(), mask[:, -1:, -1:]
    truth = plain.block_sparse_attention(*last, return_lse=True)[0]

    def check(out: Tensor) -> Deviation:
        return against_truth("out", out[:, -64:, -1:], truth, WRONG)

    call = partial(tileway.block_sparse_attention, mask=mask)
    return Workload({"q": q, "k": k, "v": v}, call, check, [dense_attention(device)])


def _block_mean(clip: Clip, device: torch.device) -> Workload:
    x = clip.noise(64 * clip.tiles, device)
    check = partial(against_truth, "out", truth=plain.block_mean(x.double()), limit=WRONG)
    return Workload({"x": x}, tileway.block_mean, check, [Contender("PyTorch mean", plain.block_mean)])


def _topk_mask(clip: Clip, device: torch.device) -> Workload:
    def with_topk(scores: Tensor) -> Tensor:
        best = scores.topk(clip.topk, sorted=False).indices
        return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)

    scores = torch.randn(1, clip.heads, clip.tiles, clip.tiles, device=device)
    check = partial(against_truth, "the mask", truth=plain.topk_mask(scores, clip.topk), limit=0)
    call = partial(tileway.topk_mask, k=clip.topk)
    return Workload({"scores": scores}, call, check, [Contender("PyTorch topk", with_topk)])


def _stage(
    prepare: Callable[[Clip, torch.device], Workload], modes: Sequence[Mode], device: torch.device
) -> list[Benchmark]:
    clip = typical_clip(device)
    return [Benchmark(clip.name, "independent", partial(prepare, clip), modes)]


block_sparse_attention = partial(_stage, _block_sparse_attention, BOTH_PASSES)
block_mean = partial(_stage, _block_mean, BOTH_PASSES)
topk_mask = partial(_stage, _topk_mask, (Mode.FORWARD,))
