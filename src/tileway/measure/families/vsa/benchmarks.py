"""The family's benchmarks, and the targets that it is held to on an H100."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import tileway
from tileway.measure.accuracy import Deviation, against_truth
from tileway.measure.cases import Benchmark, Mode, Peer, Sweep, Target, Workload, bar_and_goal, nbytes
from tileway.measure.dense import EXACT, FLASH, SDPA_NAMES, dense_attention, sdpa_backends
from tileway.measure.families.vsa import cudnn, flash_attention, flashinfer, oracle
from tileway.measure.families.vsa.peers import (
    FASTVIDEO_NAMES,
    FASTVIDEO_TRITON,
    TRITON_WITHOUT_WGMMA,
    fastvideo_peers,
    ten_videos,
    triton_without_wgmma,
)
from tileway.measure.families.vsa.shapes import (
    H3,
    LONG,
    SMALL,
    TINY,
    TOP_64,
    WAN_1_3B,
    WAN_14B,
    WRONG,
    Shape,
    typical_shape,
)
from tileway.measure.site import has_targets

BOTH_PASSES = (Mode.FORWARD, Mode.TRAINING)
MODES = (*BOTH_PASSES, Mode.DETERMINISTIC)
SPARSITIES = (0.0, 0.5, 0.7, 0.8, 0.9, 0.95)
MEMORY_TARGETS = [Target("bar", route, Mode.FORWARD, 1.6) for route in ("cubin", "cubin_portable", "triton")]
INT8_MEMORY_TARGETS = [
    *bar_and_goal("cubin", Mode.INT8, 2.6, 1.6),
    *bar_and_goal("cubin_portable", Mode.INT8, 2.6, 1.6),
]


def _targets(forward_bar: float) -> list[Target]:
    return [
        *bar_and_goal("cubin", Mode.FORWARD, forward_bar, 2.2, FASTVIDEO_NAMES),
        Target("bar", "triton", Mode.FORWARD, 1.15, (FASTVIDEO_TRITON,)),
        *MEMORY_TARGETS,
        *bar_and_goal("cubin", Mode.TRAINING, 1.6, 2.2, FASTVIDEO_NAMES),
        *bar_and_goal("cubin", Mode.DETERMINISTIC, 1.35, 1.8, FASTVIDEO_NAMES),
    ]


def _rate_targets(shape: Shape) -> list[Target]:
    """Those of `block_sparse_attention`. FlashAttention-2 is the best-known kernel that also runs on `mma.sync`."""
    density = shape.topk / shape.tiles
    return [
        *bar_and_goal("cubin_portable", Mode.FORWARD, 0.8, 0.95, (FLASH.name,), density=density),
        *bar_and_goal("cubin_portable", Mode.BACKWARD, 0.62, 0.75, (FLASH.name,), density=density),
    ]


def _int8_targets(shape: Shape, bar: float, goal: float) -> list[Target]:
    """Those of `block_sparse_attention` in 8 bits."""
    return [
        *bar_and_goal("cubin", Mode.INT8, bar, goal, (cudnn.BLOCK_SPARSE.name,)),
        *bar_and_goal("cubin_portable", Mode.INT8, 1.15, 1.4, (FLASH.name,), density=shape.topk / shape.tiles),
        *INT8_MEMORY_TARGETS,
    ]


def _cudnn_targets(bar: float, goal: float) -> list[Target]:
    return [*bar_and_goal("cubin", Mode.FORWARD, bar, goal, (cudnn.BLOCK_SPARSE.name,))]


BLOCK_SPARSE_TARGETS = {
    WAN_1_3B: _cudnn_targets(1.08, 1.25) + _rate_targets(WAN_1_3B) + _int8_targets(WAN_1_3B, 1.35, 1.6),
    WAN_14B: _cudnn_targets(1.2, 1.41) + _int8_targets(WAN_14B, 1.62, 1.94),
}
EVEN_TARGETS = [
    *bar_and_goal("cubin", Mode.FORWARD, 2.4, 2.8, FASTVIDEO_NAMES),
    *bar_and_goal("cubin", Mode.INT8, 1.2, 1.45, over=Mode.FORWARD),
    *INT8_MEMORY_TARGETS,
]
PORTABLE_TARGETS = [
    *bar_and_goal("cubin_portable", Mode.FORWARD, 1.6, 2.0, (TRITON_WITHOUT_WGMMA,)),
    *bar_and_goal("cubin_portable", Mode.BACKWARD, 1.2, 1.5, (TRITON_WITHOUT_WGMMA,)),
]
TARGETS = {WAN_1_3B: _targets(forward_bar=1.7) + PORTABLE_TARGETS, WAN_14B: _targets(forward_bar=1.6)}
HOST_TARGETS = [
    *bar_and_goal("cubin", Mode.HOST, 5.0, 3.0, SDPA_NAMES, time=True),
    *bar_and_goal("cubin", Mode.HOST_TRAINING, 3.0, 2.0, SDPA_NAMES, time=True),
]


def vsa(device: torch.device) -> list[Benchmark]:
    """Each shape on each kind of input. Even inputs come first, since they are the ones that do not favour us."""
    on_gpu = device.type == "cuda"
    targets = TARGETS if has_targets(device) else {}
    benchmarks = []
    for shape in (WAN_1_3B, WAN_14B, H3) if on_gpu else (SMALL,):
        peers, own = _peers(shape, device), targets.get(shape, ())
        independent = Benchmark(shape.name, "independent", partial(_vsa, shape, "independent"), peers, MODES, own)
        if shape is WAN_1_3B:
            peer = triton_without_wgmma(shape.grid, shape.topk)
            independent = replace(independent, peers=[*peers, peer], modes=(*MODES, Mode.BACKWARD))
        smooth = Benchmark(shape.name, "smooth", partial(_vsa, shape, "smooth"), peers, MODES)
        even = Benchmark(shape.name, "even", partial(_vsa, shape, "even"), peers, (*MODES, Mode.INT8))
        benchmarks += [replace(even, targets=EVEN_TARGETS if shape in targets else ()), independent, smooth]
    if on_gpu:
        benchmarks += [_long_video(values, device) for values in ("even", "independent", "smooth")]
    return [*benchmarks, _host_time(device)]


def _long_video(values: str, device: torch.device) -> Benchmark:
    """At 756,000 tokens, all the tiles' scores would take more than three times the output's memory."""
    peer, targets = ten_videos(LONG.grid, LONG.topk, values), list(MEMORY_TARGETS)
    if values != "smooth" and has_targets(device):
        targets += bar_and_goal("cubin", Mode.FORWARD, 1.35, 1.1, (peer.name,), time=True)
    return Benchmark(LONG.name, values, partial(_vsa, LONG, values), [peer], BOTH_PASSES, targets)


def _host_time(device: torch.device) -> Benchmark:
    """The host's time for a warm eager call, beside SDPA's."""
    shape = TINY if device.type == "cuda" else replace(TINY, dtype=SMALL.dtype)
    peers = [replace(peer, yardstick=True) for peer in sdpa_backends(device)]
    modes, targets = (Mode.HOST, Mode.HOST_TRAINING), HOST_TARGETS if has_targets(device) else []
    return Benchmark(shape.name, "independent", partial(_vsa, shape, "independent"), peers, modes, targets)


def vsa_sweep(device: torch.device) -> Sweep:
    """Time against sparsity, on even inputs."""
    shapes = {x: replace(typical_shape(device), sparsity=x) for x in SPARSITIES}
    points = {
        x: Benchmark(shape.name, f"sparsity {x:g}", partial(_vsa, shape, "even"), _peers(shape, device), BOTH_PASSES)
        for x, shape in shapes.items()
    }
    return Sweep("sparsity", points)


def block_sparse_attention(device: torch.device) -> list[Benchmark]:
    """Full blocks, and a random mask with the shape's count of blocks in each row."""
    if device.type != "cuda":
        return _stage(_block_sparse_attention, SMALL, dense_attention(device), (*BOTH_PASSES, Mode.INT8))
    dense = dense_attention(device), replace(FLASH, yardstick=True, caveat=EXACT)
    sparse = cudnn.BLOCK_SPARSE, cudnn.BLOCK_SPARSE_FP8, flash_attention.BLOCK_SPARSE
    modes = {
        WAN_1_3B: (*BOTH_PASSES, Mode.BACKWARD, Mode.INT8),
        WAN_14B: (Mode.FORWARD, Mode.INT8),
        TOP_64: (Mode.FORWARD,),
    }
    targets = BLOCK_SPARSE_TARGETS if has_targets(device) else {}
    benchmarks = []
    for shape, own in modes.items():
        prepare, peers = partial(_block_sparse_attention, shape), [*sparse, flashinfer.block_sparse(shape.topk), *dense]
        benchmarks.append(Benchmark(shape.name, "independent", prepare, peers, own, targets.get(shape, ())))
    return benchmarks


def block_mean(device: torch.device) -> list[Benchmark]:
    """Full blocks."""
    return _stage(_block_mean, typical_shape(device), Peer("PyTorch mean", oracle.block_mean), BOTH_PASSES)


def topk_mask(device: torch.device) -> list[Benchmark]:
    """The typical shape's scores, in fp32."""
    shape = typical_shape(device)
    return _stage(_topk_mask, shape, Peer("PyTorch topk", partial(_with_topk, k=shape.topk)), (Mode.FORWARD,))


def _stage(
    prepare: Callable[[Shape, torch.device], Workload], shape: Shape, peer: Peer, modes: Sequence[Mode]
) -> list[Benchmark]:
    return [Benchmark(shape.name, "independent", partial(prepare, shape), [peer], modes)]


def _peers(shape: Shape, device: torch.device) -> list[Peer]:
    fastvideo = fastvideo_peers(shape.grid, shape.topk) if device.type == "cuda" else []
    return [*fastvideo, dense_attention(device)]


def _vsa(shape: Shape, values: str, device: torch.device) -> Workload:
    inputs = shape.inputs(device, smooth=values == "smooth", even=values == "even")
    call = partial(tileway.vsa, grid=shape.grid, sparsity=shape.sparsity)
    return Workload(inputs, call, shape.checker(**inputs), flops=shape.useful_flops(inputs["q"], inputs["k"]))


def _block_sparse_attention(shape: Shape, device: torch.device) -> Workload:
    q, k, v = (shape.noise(64 * shape.tiles, device) for _ in range(3))
    mask = oracle.topk_mask(torch.rand(1, shape.heads, shape.tiles, shape.tiles, device=device), shape.topk)
    last = q[:, -64:, -1:].double(), k[:, :, -1:].double(), v[:, :, -1:].double(), mask[:, -1:, -1:]
    truth = oracle.block_sparse_attention(*last, return_lse=True)[0]

    def check(out: Tensor) -> Deviation:
        return against_truth("out", out[:, -64:, -1:], truth, WRONG)

    inputs = {"q": q, "k": k, "v": v, "mask": mask}
    return Workload(inputs, tileway.block_sparse_attention, check, flops=4.0 * q.numel() * 64 * shape.topk)


def _block_mean(shape: Shape, device: torch.device) -> Workload:
    x = shape.noise(64 * shape.tiles, device)
    check = partial(against_truth, "out", truth=oracle.block_mean(x.double()), limit=WRONG)
    return Workload({"x": x}, tileway.block_mean, check, moved_bytes=x.nbytes + x.nbytes // 64)


def _topk_mask(shape: Shape, device: torch.device) -> Workload:
    # Distinct scores, because `torch.topk` may break a tie either way.
    scores = torch.rand(1, shape.heads, shape.tiles, shape.tiles, device=device).argsort().float() / shape.tiles - 0.5
    truth = oracle.topk_mask(scores, shape.topk)
    call, check = partial(tileway.topk_mask, k=shape.topk), partial(against_truth, "the mask", truth=truth, limit=0)
    return Workload({"scores": scores}, call, check, moved_bytes=nbytes(scores, truth))


def _with_topk(scores: Tensor, k: int) -> Tensor:
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, scores.topk(k, sorted=False).indices, True)
