"""The stages' benchmarks, beside a device copy that moves as many bytes, and the targets on an H100."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileway.measure.accuracy import Deviation, against_truth
from tileway.measure.cases import Benchmark, Mode, Peer, Workload, bar_and_goal, nbytes
from tileway.measure.families.vdn_stages import oracle, shapes
from tileway.measure.families.vdn_stages.shapes import H3, SMALL, Shape
from tileway.measure.site import has_targets
from tileway.ops.vdn.stages import api

# The oracle runs on the last four frames. The first two of them lack the frames that their convolution reads.
SAMPLED, HALO = 4, 2
WRONG = 4e-3  # One rounding to bf16 errs by at most 2**-8 of each value.

COPY = "device copy"
TARGETS = bar_and_goal("cubin", Mode.FORWARD, 0.90, 0.97, (COPY,))


def of(stage: str, device: torch.device) -> list[Benchmark]:
    """The benchmarks of the public function of this name. SGLang gives `silu_l2norm` alone a fused view."""
    shape = H3 if device.type == "cuda" else SMALL
    peer = _device_copy(_moved_bytes(stage, shape))
    if stage == "gather_linear_state":  # Its kernel takes less time than its eager call does.
        modes = (Mode.GRAPH,) if device.type == "cuda" else (Mode.FORWARD,)
        return [Benchmark(str(shape), "dense", partial(_gather, shape), [peer], modes)]
    layouts = {"dense": shape} | ({"fused": replace(shape, is_fused=True)} if stage == "silu_l2norm" else {})
    targets = TARGETS if has_targets(device) else ()
    return [
        Benchmark(str(shape), values, partial(on_tokens, stage, each), [peer], targets=targets)
        for values, each in layouts.items()
    ]


def _moved_bytes(stage: str, shape: Shape) -> int:
    arguments = getattr(shapes, stage)(shape, torch.device("meta"))
    tensors, results = shapes.split(arguments)[0], _as_tuple(getattr(api, stage)(**arguments))
    if stage == "gather_linear_state":
        los, his = (set(ends) for ends in zip(*arguments["bounds"], strict=True))
        tensors["prefix"] = tensors["prefix"][: sum(lo > 0 for lo in los)]
        tensors["suffix"] = tensors["suffix"][: sum(hi < shape.frames - 1 for hi in his)]
    return nbytes(*tensors.values(), *results)


def on_tokens(stage: str, shape: Shape, device: torch.device) -> Workload:
    """The workload of a stage whose inputs are tokens."""
    tensors, options = shapes.split(getattr(shapes, stage)(shape, device))
    run = partial(getattr(api, stage), **options)
    sampled = {name: (x if name == "weight" else _last(x, SAMPLED, shape.frames)) for name, x in tensors.items()}
    sampled_options = options | ({"frames": SAMPLED} if "frames" in options else {})
    truths = _as_tuple(getattr(oracle, stage)(**_doubled(sampled), **sampled_options))

    def check(out: Tensor) -> Deviation:
        results = (out,) if len(truths) == 1 else run(**tensors)  # The bench keeps only the first of several.
        frames = SAMPLED - HALO
        deviations = [
            against_truth(f"out{index or ''}", _last(x, frames, shape.frames), _last(truth, frames, SAMPLED), WRONG)
            for index, (x, truth) in enumerate(zip(results, truths, strict=True))
        ]
        return max(deviations, key=lambda deviation: deviation.error)

    return Workload(tensors, lambda **each: _as_tuple(run(**each))[0], check, moved_bytes=_moved_bytes(stage, shape))


def _gather(shape: Shape, device: torch.device) -> Workload:
    tensors, options = shapes.split(shapes.gather_linear_state(shape, device))
    truth = oracle.gather_linear_state(**_doubled(tensors), bounds=options["bounds"])
    check = partial(against_truth, "out", truth=truth, limit=WRONG)
    moved = _moved_bytes("gather_linear_state", shape)
    return Workload(tensors, partial(api.gather_linear_state, **options), check, moved_bytes=moved)


def _last(x: Tensor, frames: int, among: int) -> Tensor:
    """The last frames of a tensor whose first axis counts frames or tokens."""
    return x[-frames * len(x) // among :]


def _doubled(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: x.double() for name, x in tensors.items()}


def _as_tuple(returned: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return returned if isinstance(returned, tuple) else (returned,)


def _device_copy(moved: int) -> Peer:
    """A peer that reads half of `moved` bytes, and writes the other half."""
    return Peer(COPY, _copy, yardstick=True, arrange=partial(_buffers, moved // 2))


def _buffers(size: int, **inputs: Tensor) -> dict[str, Tensor]:
    source = torch.randn(size // 2, dtype=torch.bfloat16, device=next(iter(inputs.values())).device)
    return {"source": source, "target": torch.empty_like(source)}


def _copy(source: Tensor, target: Tensor) -> Tensor:
    return target.copy_(source)
