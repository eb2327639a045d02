"""The family's benchmarks, and the targets that `vsa` is held to on an H100."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import tileway
from tileway.measure.accuracy import Deviation, against_truth
from tileway.measure.cases import Benchmark, Mode, Peer, Sweep, Target, Workload, bar_and_goal
from tileway.measure.dense import SDPA_NAMES, dense_attention, sdpa_backends
from tileway.measure.families.vsa import oracle
from tileway.measure.families.vsa.peers import FASTVIDEO_CUDA, FASTVIDEO_TRITON, fastvideo_layers, ten_clips
from tileway.measure.families.vsa.shapes import H3, LONG, SMALL, TINY, WAN_1_3B, WAN_14B, WRONG, Clip, typical_clip
from tileway.measure.site import has_targets

BOTH_PASSES = (Mode.FORWARD, Mode.TRAINING)
MODES = (*BOTH_PASSES, Mode.DETERMINISTIC)
SPARSITIES = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95)


def _targets(forward_bar: float) -> list[Target]:
    fastvideo = (FASTVIDEO_CUDA, FASTVIDEO_TRITON)
    return [
        *bar_and_goal("cubin", Mode.FORWARD, forward_bar, 2.2, fastvideo),
        Target("bar", "cubin", Mode.FORWARD, 1.6),
        Target("bar", "triton", Mode.FORWARD, 1.15, (FASTVIDEO_TRITON,)),
        Target("bar", "triton", Mode.FORWARD, 1.6),
        *bar_and_goal("cubin", Mode.TRAINING, 1.6, 2.2, fastvideo),
        *bar_and_goal("cubin", Mode.DETERMINISTIC, 1.35, 1.8, fastvideo),
    ]


TARGETS = {WAN_1_3B: _targets(forward_bar=1.7), WAN_14B: _targets(forward_bar=1.6)}
# At 756,000 tokens, all the tiles' scores would take more than three times the output's memory.
LONG_TARGETS = [Target("bar", route, Mode.FORWARD, 1.6) for route in ("cubin", "triton")]
HOST_TARGETS = [
    *bar_and_goal("cubin", Mode.HOST, 5.0, 3.0, SDPA_NAMES, time=True),
    *bar_and_goal("cubin", Mode.HOST_TRAINING, 3.0, 2.0, SDPA_NAMES, time=True),
]


def vsa(device: torch.device) -> list[Benchmark]:
    """Each clip on independent inputs, which are the harder ones and carry the targets, and on smooth ones."""
    on_gpu = device.type == "cuda"
    targets = TARGETS if has_targets(device) else {}
    benchmarks = []
    for clip in (WAN_1_3B, WAN_14B, H3) if on_gpu else (SMALL,):
        peers, own = _peers(clip, device), targets.get(clip, ())
        benchmarks += [
            Benchmark(clip.name, "independent", partial(_vsa, clip, False), peers, MODES, own),
            Benchmark(clip.name, "smooth", partial(_vsa, clip, True), peers, MODES),
        ]
    for values in ("independent", "smooth") if on_gpu else ():
        prepare, peer = partial(_vsa, LONG, values == "smooth"), ten_clips(LONG.grid, LONG.topk, values)
        benchmarks.append(Benchmark(LONG.name, values, prepare, [peer], BOTH_PASSES, LONG_TARGETS))
    return [*benchmarks, _host_time(device)]


def _host_time(device: torch.device) -> Benchmark:
    """The host's time for a warm eager call, beside SDPA's."""
    clip = TINY if device.type == "cuda" else replace(TINY, dtype=SMALL.dtype)
    peers = [replace(peer, yardstick=True) for peer in sdpa_backends(device)]
    modes, targets = (Mode.HOST, Mode.HOST_TRAINING), HOST_TARGETS if has_targets(device) else []
    return Benchmark(clip.name, "independent", partial(_vsa, clip, False), peers, modes, targets)


def vsa_sweep(device: torch.device) -> Sweep:
    """Time against sparsity, on independent inputs."""
    clips = {x: replace(typical_clip(device), sparsity=x) for x in SPARSITIES}
    points = {
        x: Benchmark(clip.name, f"sparsity {x:g}", partial(_vsa, clip, False), _peers(clip, device), BOTH_PASSES)
        for x, clip in clips.items()
    }
    return Sweep("sparsity", points)


def block_sparse_attention(device: torch.device) -> list[Benchmark]:
    """A random mask with the typical clip's count of blocks in each row."""
    return _stage(_block_sparse_attention, typical_clip(device), dense_attention(device), BOTH_PASSES)


def block_mean(device: torch.device) -> list[Benchmark]:
    """Full blocks."""
    return _stage(_block_mean, typical_clip(device), Peer("PyTorch mean", oracle.block_mean), BOTH_PASSES)


def topk_mask(device: torch.device) -> list[Benchmark]:
    """The typical clip's scores, in fp32."""
    clip = typical_clip(device)
    return _stage(_topk_mask, clip, Peer("PyTorch topk", partial(_with_topk, k=clip.topk)), (Mode.FORWARD,))


def _stage(
    prepare: Callable[[Clip, torch.device], Workload], clip: Clip, peer: Peer, modes: Sequence[Mode]
) -> list[Benchmark]:
    return [Benchmark(clip.name, "independent", partial(prepare, clip), [peer], modes)]


def _peers(clip: Clip, device: torch.device) -> list[Peer]:
    layers = fastvideo_layers(clip.grid, clip.topk) if device.type == "cuda" else []
    return [*layers, dense_attention(device)]


def _vsa(clip: Clip, smooth: bool, device: torch.device) -> Workload:
    inputs = clip.inputs(device, smooth=smooth)
    return Workload(inputs, partial(tileway.vsa, grid=clip.grid, sparsity=clip.sparsity), clip.checker(**inputs))


def _block_sparse_attention(clip: Clip, device: torch.device) -> Workload:
    q, k, v = (clip.noise(64 * clip.tiles, device) for _ in range(3))
    mask = oracle.topk_mask(torch.rand(1, clip.heads, clip.tiles, clip.tiles, device=device), clip.topk)
    last = q[:, -64:, -1:].double(), k[:, :, -1:].double(), v[:, :, -1:].double(), mask[:, -1:, -1:]
    truth = oracle.block_sparse_attention(*last, return_lse=True)[0]

    def check(out: Tensor) -> Deviation:
        return against_truth("out", out[:, -64:, -1:], truth, WRONG)

    call = partial(tileway.block_sparse_attention, mask=mask)
    return Workload({"q": q, "k": k, "v": v}, call, check)


def _block_mean(clip: Clip, device: torch.device) -> Workload:
    x = clip.noise(64 * clip.tiles, device)
    check = partial(against_truth, "out", truth=oracle.block_mean(x.double()), limit=WRONG)
    return Workload({"x": x}, tileway.block_mean, check)


def _topk_mask(clip: Clip, device: torch.device) -> Workload:
    # Distinct scores, because `torch.topk` may break a tie either way.
    scores = torch.rand(1, clip.heads, clip.tiles, clip.tiles, device=device).argsort().float() / clip.tiles - 0.5
    check = partial(against_truth, "the mask", truth=oracle.topk_mask(scores, clip.topk), limit=0)
    return Workload({"scores": scores}, partial(tileway.topk_mask, k=clip.topk), check)


def _with_topk(scores: Tensor, k: int) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, scores.topk(k, sorted=False).indices, True)
