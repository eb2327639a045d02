"""diffusers' models with random weights, made on the device, and the inputs of one denoising step."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from tileway.measure.cases import Peer
from tileway.measure.families.vsa import shapes

DENSE = "diffusers dense"
UNMASKED = "diffusers dense unmasked"
CHANNELS = 16


@dataclass(frozen=True)
class Wan:
    """A model's configuration around its attention call, and the length of its prompt."""

    shape: shapes.Shape
    layers: int
    ffn_dim: int
    text_dim: int = 4096
    text_tokens: int = 512

    @property
    def suffix(self) -> int:
        """How many tokens of text follow the video in self-attention."""
        return 0

    def build(self) -> Any:
        from diffusers import WanTransformer3DModel

        return WanTransformer3DModel(
            num_attention_heads=self.shape.heads,
            attention_head_dim=self.shape.head_dim,
            num_layers=self.layers,
            ffn_dim=self.ffn_dim,
            text_dim=self.text_dim,
        )

    def blocks(self, model: Any) -> list[Any]:
        return list(model.blocks)

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        return _inputs(self, device)


@dataclass(frozen=True)
class Hunyuan:
    """HunyuanVideo, with `layers` blocks of each of its two kinds. Three quarters of its prompt are padding."""

    shape: shapes.Shape
    layers: int
    text_dim: int = 4096
    text_tokens: int = 256
    pooled_dim: int = 768

    @property
    def suffix(self) -> int:
        """How many tokens of text follow the video in self-attention."""
        return self.text_tokens

    def build(self) -> Any:
        from diffusers import HunyuanVideoTransformer3DModel

        return HunyuanVideoTransformer3DModel(
            num_attention_heads=self.shape.heads,
            attention_head_dim=self.shape.head_dim,
            num_layers=self.layers,
            num_single_layers=self.layers,
            text_embed_dim=self.text_dim,
            pooled_projection_dim=self.pooled_dim,
            rope_axes_dim=[self.shape.head_dim * share // 16 for share in (2, 7, 7)],
        )

    def blocks(self, model: Any) -> list[Any]:
        return [*model.transformer_blocks, *model.single_transformer_blocks]

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        words = torch.arange(self.text_tokens, device=device) < self.text_tokens // 4
        return _inputs(self, device) | {
            "encoder_attention_mask": words[None].to(self.shape.dtype),
            "pooled_projections": torch.randn(1, self.pooled_dim, dtype=self.shape.dtype, device=device),
            "guidance": torch.tensor([6000.0], dtype=self.shape.dtype, device=device),
        }


Config = Wan | Hunyuan

WAN_1_3B = Wan(shapes.WAN_1_3B, layers=30, ffn_dim=8960)
WAN_14B = Wan(shapes.WAN_14B, layers=2, ffn_dim=13824)
HUNYUAN = Hunyuan(shapes.Shape("HunyuanVideo", (33, 45, 80), heads=24, sparsity=0.9), layers=1)
SMALL_WAN = Wan(replace(shapes.SMALL, grid=(5, 10, 14)), layers=2, ffn_dim=256, text_dim=32, text_tokens=8)
SMALL_HUNYUAN = Hunyuan(
    replace(SMALL_WAN.shape, name="small HunyuanVideo", head_dim=32), layers=1, text_dim=32, text_tokens=8, pooled_dim=8
)


def _inputs(config: Config, device: torch.device) -> dict[str, Tensor]:
    randn = partial(torch.randn, dtype=config.shape.dtype, device=device)
    frames, height, width = config.shape.grid
    return {
        "hidden_states": randn(1, CHANNELS, frames, 2 * height, 2 * width),
        "encoder_hidden_states": randn(1, config.text_tokens, config.text_dim),
        "timestep": torch.tensor([500], device=device),
    }


@lru_cache(maxsize=1)
def _original(config: Config, device: torch.device) -> Any:
    with device:
        model = config.build()
    for name, parameter in model.named_parameters():
        if set(name.split(".")).isdisjoint(model._keep_in_fp32_modules or ()):  # `from_pretrained` casts the same ones.
            parameter.data = parameter.data.to(config.shape.dtype)
    return model.eval()


def model_of(config: Config, device: torch.device, *, is_compiled: bool = False) -> Any:
    """A model that shares its weights with the others of that configuration. Blocks of one kind compile once."""
    original = _original(config, device)
    model = copy.deepcopy(original, {id(parameter): parameter for parameter in original.parameters()})
    for block in config.blocks(model) if is_compiled else ():
        block.compile(fullgraph=True, dynamic=False)
    return model


def step(model: Any, **inputs: Tensor) -> Tensor:
    noise: Tensor = model(**inputs, return_dict=False)[0]
    return noise


def dense_peers(config: Config, *, is_compiled: bool = False) -> list[Peer]:
    """The same model on its default attention.

    HunyuanVideo always gives SDPA a mask, which bars its fastest kernels. So it also runs with the padding cut off the
    prompt and with no mask, which gives the same result.
    """
    dense = partial(_dense_step, config, is_compiled)
    peers = [Peer(DENSE, partial(dense, is_masked=True), yardstick=True)]
    if isinstance(config, Hunyuan):
        peers.append(Peer(UNMASKED, partial(dense, is_masked=False), yardstick=True, arrange=_without_padding))
    return peers


@lru_cache(maxsize=1)
def _dense_model(config: Config, device: torch.device, is_compiled: bool, is_masked: bool) -> Any:
    model = model_of(config, device, is_compiled=is_compiled)
    for block in () if is_masked else config.blocks(model):
        block.attn.register_forward_pre_hook(_without_mask, with_kwargs=True)
    return model


def _dense_step(config: Config, is_compiled: bool, is_masked: bool, **inputs: Tensor) -> Tensor:
    return step(_dense_model(config, inputs["timestep"].device, is_compiled, is_masked), **inputs)


def _without_mask(_: object, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return args, kwargs | {"attention_mask": None}


def _without_padding(**inputs: Tensor) -> dict[str, Tensor]:
    words = int(inputs["encoder_attention_mask"].count_nonzero())
    return inputs | {name: inputs[name][:, :words] for name in ("encoder_hidden_states", "encoder_attention_mask")}
