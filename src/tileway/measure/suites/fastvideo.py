"""`tileway bench fastvideo`: the stand-in's `video_sparse_attn` beside the real one, on the same tiled tensors."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

import tileway
from tileway.integrations.fastvideo import finder
from tileway.measure.cases import Benchmark, Mode, Peer, Target, Workload
from tileway.measure.families.vsa.peers import FASTVIDEO_NAMES, fastvideo_peers
from tileway.measure.families.vsa.shapes import SMALL, WAN_1_3B, WAN_14B, Shape
from tileway.measure.site import has_targets
from tileway.measure.suites import Suite

STAND_IN = "tileway.integrations.fastvideo.kernel"
MODES = (Mode.FORWARD, Mode.TRAINING)
TARGETS = (
    Target("bar", "cubin", Mode.FORWARD, 1.0, FASTVIDEO_NAMES),
    Target("bar", "cubin", Mode.FORWARD, 2.0),
    Target("bar", "cubin_portable", Mode.FORWARD, 2.0),
    Target("bar", "cubin", Mode.TRAINING, 1.15, FASTVIDEO_NAMES),
)


def _benchmarks(device: torch.device) -> list[Benchmark]:
    if device.type != "cuda":
        return [Benchmark(SMALL.name, "independent", partial(_workload, SMALL, "independent"), (), MODES)]
    targets = TARGETS if has_targets(device) else ()
    return [
        Benchmark(shape.name, values, partial(_workload, shape, values), _peers(shape), MODES, targets)
        for shape in (WAN_1_3B, WAN_14B)
        for values in ("even", "independent")
    ]


def _peers(shape: Shape) -> list[Peer]:
    call = partial(_attend, finder.PACKAGE, shape.topk)
    peers = fastvideo_peers(shape.grid, shape.topk)
    return [replace(peer, call=call, why_absent=partial(_why_absent, peer.why_absent)) for peer in peers]


def _why_absent(otherwise: Callable[[], str]) -> str:
    return "the stand-in hides the real package: run without --fastvideo" if finder.is_added() else otherwise()


def _workload(shape: Shape, values: str, device: torch.device) -> Workload:
    layout, inputs = tileway.TileLayout(shape.grid), shape.inputs(device, even=values == "even")
    check = shape.checker(**inputs)
    tiled = {name: layout.tile(x).transpose(1, 2).contiguous() for name, x in inputs.items()}
    return Workload(
        {**tiled, "sizes": layout.sizes(device)},
        partial(_attend, STAND_IN, shape.topk),
        lambda out: check(layout.untile(out.transpose(1, 2))),
        flops=shape.useful_flops(inputs["q"], inputs["k"]),
    )


def _attend(package: str, topk: int, q: Tensor, k: Tensor, v: Tensor, gate: Tensor, sizes: Tensor) -> Tensor:
    out: Tensor = import_module(package).video_sparse_attn(q, k, v, sizes, sizes, topk, (4, 4, 4), gate)
    return out


SUITE = Suite(("block_sparse_attention", "topk_mask"), _benchmarks)
