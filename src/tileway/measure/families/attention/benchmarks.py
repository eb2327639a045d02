"""The benchmarks of `attention`, and the targets that it is held to on an H100."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

import tileway
from tileway.measure.accuracy import Deviation, against_truth
from tileway.measure.cases import Benchmark, Mode, Peer, Sweep, Target, Workload, bar_and_goal
from tileway.measure.dense import CUDNN, dense_attention
from tileway.measure.families.attention import oracle, sparse
from tileway.measure.families.attention.peers import (
    REGROUPED_SOL_ATTN,
    SOL_ATTN,
    our_dense_attention,
    peers,
    sol_attn_peers,
    sparge_attn,
)
from tileway.measure.families.vsa.benchmarks import INT8_MEMORY_TARGETS
from tileway.measure.families.vsa.shapes import SMALL, WAN_1_3B, WAN_14B, WRONG, Shape, typical_shape
from tileway.measure.site import has_targets

MODES = (Mode.FORWARD, Mode.INT8)
TARGETS = [
    *bar_and_goal("cubin", Mode.FORWARD, 1.08, 1.2, (CUDNN.name,)),
    *bar_and_goal("cubin", Mode.INT8, 1.42, 1.7, (CUDNN.name,)),
    *INT8_MEMORY_TARGETS,
]

LONG = Shape("756000 tokens", (210, 45, 80), heads=4, sparsity=0.95)
SWEPT_LENGTHS = {"cuda": [2048 * 2**step for step in range(7)], "cpu": [256, 512, 1024]}
SPARSE_MEMORY_TARGETS = [
    target for route in ("cubin", "cubin_portable") for mode in MODES for target in bar_and_goal(route, mode, 3.6, 2.0)
]
SOL_ATTN_TARGETS = [
    *bar_and_goal("cubin", Mode.FORWARD, 1.0, 1.25, (SOL_ATTN,)),
    *bar_and_goal("cubin", Mode.INT8, 1.3, 1.7, (SOL_ATTN,)),
]
SPARSE_TARGETS = {
    WAN_1_3B: [
        *SOL_ATTN_TARGETS,
        *bar_and_goal("cubin_portable", Mode.INT8, 0.82, 1.1, (SOL_ATTN,)),
        *SPARSE_MEMORY_TARGETS,
    ],
    WAN_14B: [*SOL_ATTN_TARGETS, *SPARSE_MEMORY_TARGETS],
    LONG: SPARSE_MEMORY_TARGETS,
}


def attention(device: torch.device) -> list[Benchmark]:
    """Self-attention over all the tokens of a video: exact, and then at each shape's sparsity."""
    shapes = (WAN_1_3B, WAN_14B) if device.type == "cuda" else (SMALL,)
    targets, sparse_targets = (TARGETS, SPARSE_TARGETS) if has_targets(device) else ([], {})
    benchmarks = [
        Benchmark(shape.name, "independent", partial(_workload, shape), peers(device), MODES, targets)
        for shape in shapes
    ]
    for shape in shapes:
        rivals = [*_sparse_peers(shape, device), dense_attention(device)]
        benchmarks.append(_sparse(shape, "sparse", rivals, sparse_targets.get(shape, ())))
    if device.type == "cuda":
        # Dense attention would take seconds a call here.
        rivals = [peer for peer in _sparse_peers(LONG, device) if peer.name != REGROUPED_SOL_ATTN]
        benchmarks.append(_sparse(LONG, "sparse", rivals, sparse_targets.get(LONG, ())))
    return benchmarks


def sweep(device: torch.device) -> Sweep:
    """Time against length, beside dense attention, which shows from what length sparsity pays."""
    typical, rivals = typical_shape(device), [dense_attention(device), *our_dense_attention()]
    values = f"{typical.heads} heads at sparsity {typical.sparsity:g}"
    shapes = {x: replace(typical, name=f"{x} tokens", grid=(1, 1, x)) for x in SWEPT_LENGTHS[device.type]}
    return Sweep("tokens", {x: _sparse(shape, values, rivals) for x, shape in shapes.items()})


def _sparse_peers(shape: Shape, device: torch.device) -> list[Peer]:
    if device.type != "cuda":
        return []
    return [*sol_attn_peers(shape.sparsity, shape.head_dim), sparge_attn(shape.sparsity)]


def _sparse(shape: Shape, values: str, rivals: Sequence[Peer], targets: Sequence[Target] = ()) -> Benchmark:
    return Benchmark(shape.name, values, partial(_sparse_workload, shape), rivals, MODES, targets)


def _sparse_workload(shape: Shape, device: torch.device) -> Workload:
    """Noise is the hard case: neighbouring blocks of queries share few of their keys."""
    inputs = {name: shape.noise(math.prod(shape.grid), device) for name in "qkv"}
    return sparse.workload(inputs, shape.sparsity, WRONG)


def _workload(shape: Shape, device: torch.device) -> Workload:
    tokens = math.prod(shape.grid)
    q, k, v = (shape.noise(tokens, device) for _ in range(3))
    rows = torch.linspace(0, tokens - 1, sparse.SAMPLED_ROWS, device=device).long()
    truth = oracle.attention(q[:, rows, -1:].double(), k[:, :, -1:].double(), v[:, :, -1:].double())

    def check(out: Tensor) -> Deviation:
        return against_truth("out", out[:, rows, -1:], truth, WRONG)

    return Workload({"q": q, "k": k, "v": v}, tileway.attention, check, flops=4.0 * q.numel() * tokens)
