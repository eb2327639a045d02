"""`tileway bench diffusers`: one denoising step of a Wan model with random weights, with VSA and without."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from tileway.integrations.diffusers import enable_vsa, host
from tileway.integrations.diffusers.gates import GATE
from tileway.measure.accuracy import Deviation
from tileway.measure.cases import Benchmark, Mode, Peer, Target, Workload
from tileway.measure.families.vsa.shapes import SMALL, WAN_1_3B, Shape
from tileway.measure.site import has_targets
from tileway.measure.suites import Suite

DENSE = "diffusers dense"
CHANNELS = 16
TARGETS = (
    Target("bar", "cubin", Mode.FORWARD, 1.35, (DENSE,)),
    Target("bar", "cubin", Mode.FORWARD, 1.15, (DENSE,), memory=True),
    Target("bar", "cubin_portable", Mode.FORWARD, 1.15, (DENSE,), memory=True),
)


@dataclass(frozen=True)
class Wan:
    """A model's configuration around its attention call, and the length of its prompt."""

    shape: Shape
    layers: int
    ffn_dim: int
    text_dim: int
    text_tokens: int


REAL = Wan(WAN_1_3B, layers=30, ffn_dim=8960, text_dim=4096, text_tokens=512)
TINY = Wan(replace(SMALL, grid=(5, 10, 14)), layers=2, ffn_dim=256, text_dim=32, text_tokens=8)


def benchmarks(device: torch.device) -> list[Benchmark]:
    """Wan 1.3B at 480p on a GPU, and something small on a CPU."""
    wan = REAL if device.type == "cuda" else TINY
    targets = TARGETS if has_targets(device) else ()
    dense = Peer(DENSE, partial(_dense_step, wan), yardstick=True)
    return [Benchmark(wan.shape.name, "random weights", partial(_prepare, wan), [dense], targets=targets)]


@lru_cache(maxsize=1)
def _dense_model(wan: Wan, device: torch.device) -> Any:
    from diffusers import WanTransformer3DModel

    with device:
        model = WanTransformer3DModel(
            num_attention_heads=wan.shape.heads,
            attention_head_dim=wan.shape.head_dim,
            num_layers=wan.layers,
            ffn_dim=wan.ffn_dim,
            text_dim=wan.text_dim,
        )
    for name, parameter in model.named_parameters():
        if set(name.split(".")).isdisjoint(model._keep_in_fp32_modules):  # `from_pretrained` casts the same ones.
            parameter.data = parameter.data.to(wan.shape.dtype)
    return model.eval()


def _step(model: Any, latents: Tensor, timestep: Tensor, prompt: Tensor) -> Tensor:
    noise: Tensor = model(latents, timestep, prompt, return_dict=False)[0]
    return noise


def _dense_step(wan: Wan, latents: Tensor, timestep: Tensor, prompt: Tensor) -> Tensor:
    return _step(_dense_model(wan, latents.device), latents, timestep, prompt)


@torch.no_grad()
def _prepare(wan: Wan, device: torch.device) -> Workload:
    shape, randn = wan.shape, partial(torch.randn, dtype=wan.shape.dtype, device=device)
    frames, height, width = shape.grid
    latents = randn(1, CHANNELS, frames, 2 * height, 2 * width)
    prompt, timestep = randn(1, wan.text_tokens, wan.text_dim), torch.tensor([500], device=device)

    dense = _dense_model(wan, latents.device)
    shared_weights = {id(parameter): parameter for parameter in dense.parameters()}
    model = copy.deepcopy(dense, shared_weights)
    enable_vsa(model, shape.sparsity, "zeros")
    for block in model.blocks:
        getattr(block, GATE).reset_parameters()
    check = _checker(shape, model, latents)
    return Workload({"latents": latents, "timestep": timestep, "prompt": prompt}, partial(_step, model), check)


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


def _why_absent() -> str:
    return "" if find_spec("diffusers") else f"diffusers is not installed: {host.INSTALL}"


SUITE = Suite(("vsa",), benchmarks, _why_absent)
