"""The linear branch's benchmarks, and the targets that it is held to on an H100."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from tileway.measure.accuracy import Deviation, against_truth
from tileway.measure.cases import Benchmark, Mode, Peer, Target, Workload, bar_and_goal, nbytes
from tileway.measure.families.vdn_branch import oracle
from tileway.measure.families.vdn_branch.peers import STAGED_CHAIN, staged_chain
from tileway.measure.families.vdn_branch.shapes import CONVS, H3, SMALL, Shape, with_convs
from tileway.measure.families.vdn_branch.smoke import OUT_LIMIT
from tileway.measure.site import has_targets
from tileway.ops.vdn.branch import api

PROMPT = 512
TARGETS = (
    *bar_and_goal("triton", Mode.FORWARD, 2.5, 4.0, (STAGED_CHAIN,)),
    Target("bar", "triton", Mode.BACKWARD, 4.0, over=Mode.FORWARD, time=True),
    Target("goal", "triton", Mode.BACKWARD, 2.5, over=Mode.FORWARD, time=True),
)


def linear_branch(device: torch.device) -> list[Benchmark]:
    """Both convs and a text state. The stages have no gradients, so the backward has another peer."""
    shape, targets = _shape(device), TARGETS if has_targets(device) else ()
    peers = {
        Mode.FORWARD: Peer(STAGED_CHAIN, partial(with_convs, staged_chain, grid=shape.grid)),
        Mode.BACKWARD: Peer("plain PyTorch", partial(with_convs, oracle.linear_branch, grid=shape.grid)),
    }
    prepare = partial(workload, shape)
    return [Benchmark(shape.name, "independent", prepare, [peer], [mode], targets) for mode, peer in peers.items()]


def text_state(device: torch.device) -> list[Benchmark]:
    """A prompt with as many heads as the video."""
    shape, peer = _shape(device), Peer("plain PyTorch", oracle.text_state)
    return [Benchmark(shape.name, "independent", partial(_text_state, shape), [peer], (Mode.FORWARD, Mode.TRAINING))]


def _shape(device: torch.device) -> Shape:
    return H3 if device.type == "cuda" else SMALL


def workload(shape: Shape, device: torch.device) -> Workload:
    """`linear_branch` at this shape."""
    inputs = shape.inputs(device)
    last_head = {name: inputs[name][:, :, -1:] for name in ("q", "k", "v", "alpha", "beta", "gate")}
    last_head |= {name: inputs[name][-shape.head_dim :] for name in CONVS}
    last_head |= {"text_state": inputs["text_state"][:, -1:], "norm_weight": inputs["norm_weight"]}
    truth = with_convs(oracle.linear_branch, grid=shape.grid, **{name: x.double() for name, x in last_head.items()})

    def check(out: Tensor) -> Deviation:
        return against_truth("out", out[:, :, -1:], truth, OUT_LIMIT)

    call = partial(with_convs, api.linear_branch, grid=shape.grid)
    return Workload(inputs, call, check, moved_bytes=nbytes(*inputs.values(), inputs["v"]))


def _text_state(shape: Shape, device: torch.device) -> Workload:
    inputs = shape.prompt(PROMPT, device)
    truth = oracle.text_state(inputs["k"].double(), inputs["v"].double(), inputs["beta"].double())
    check = partial(against_truth, "out", truth=truth, limit=OUT_LIMIT)
    return Workload(inputs, api.text_state, check, moved_bytes=nbytes(*inputs.values(), truth.float()))
