"""A step of a Wan model under `enable_vsa`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileway.integrations.diffusers import enable_vsa
from tileway.integrations.gate_files import GATE
from tileway.measure.accuracy import Deviation
from tileway.measure.cases import Benchmark, Mode, Target, Workload
from tileway.measure.families.vsa.shapes import Shape
from tileway.measure.site import has_targets
from tileway.measure.suites.diffusers import models
from tileway.measure.suites.diffusers.models import DENSE, Wan

TARGETS = (
    Target("bar", "cubin", Mode.FORWARD, 1.35, (DENSE,)),
    Target("bar", "cubin", Mode.FORWARD, 1.15, (DENSE,), memory=True),
    Target("bar", "cubin_portable", Mode.FORWARD, 1.15, (DENSE,), memory=True),
)


def benchmarks(device: torch.device) -> list[Benchmark]:
    """Wan 1.3B at 480p on a GPU, and something small on a CPU."""
    wan = models.WAN_1_3B if device.type == "cuda" else models.SMALL_WAN
    targets, peers = TARGETS if has_targets(device) else (), models.dense_peers(wan)
    return [Benchmark(f"{wan.shape.name} VSA", "random weights", partial(_prepare, wan), peers, targets=targets)]


@torch.no_grad()
def _prepare(wan: Wan, device: torch.device) -> Workload:
    inputs = wan.inputs(device)
    latents = inputs["hidden_states"]
    model = models.model_of(wan, latents.device)
    enable_vsa(model, wan.shape.sparsity, "zeros")
    for block in model.blocks:
        getattr(block, GATE).reset_parameters()
    return Workload(inputs, partial(models.step, model), _checker(wan.shape, model, latents))


def _checker(shape: Shape, model: Any, latents: Tensor) -> Callable[[Tensor], Deviation]:
    """A step must be finite, and the first block's attention right at full size.

    The step's own output is a poor witness: with random weights, attention is a small part of it.
    """
    block, rotary = model.blocks[0], model.rope(latents)
    attn, heads = block.attn1, (shape.heads, shape.head_dim)
    x = shape.noise(math.prod(shape.grid), latents.device).flatten(2)
    turns = torch.complex(rotary[0][..., ::2].float(), rotary[1][..., ::2].float())

    def turned(y: Tensor) -> Tensor:
        pairs = torch.view_as_complex(y.float().view(*x.shape[:2], shape.heads, -1, 2))
        return torch.view_as_real(pairs * turns).flatten(3).to(y.dtype)

    q, k = turned(attn.norm_q(attn.to_q(x))), turned(attn.norm_k(attn.to_k(x)))
    judge = shape.checker(q, k, attn.to_v(x).unflatten(2, heads), getattr(block, GATE)(x).unflatten(2, heads))

    def check(out: Tensor) -> Deviation:
        attended: list[Tensor] = []
        with attn.to_out[0].register_forward_pre_hook(lambda _, args: attended.extend(args)):
            attn(x, None, None, rotary)
        deviation = replace(judge(attended[0].view(1, -1, *heads)), name="the first block's attention")
        return deviation if out.isfinite().all() else replace(deviation, name="the step", error=math.inf)

    return check
