"""Finds diffusers and its Wan model, and refuses the states of that model in which VSA would go wrong."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

INSTALL = "pip install 'diffusers>=0.37'"
NO_CONTEXT_PARALLELISM = (
    "enable_vsa does not support diffusers' context parallelism, which leaves each rank a part of the video: "
    "use one of the two, or build the layer from tileway.vsa and tileway.distributed.ulysses"
)


def wan_model(transformer: object) -> tuple[Any, list[Any]]:
    """The model and its blocks, without the wrappers that compiling or checkpointing may have put around them."""
    try:
        from diffusers.models.transformers.transformer_wan import WanAttention, WanTransformer3DModel
    except ImportError as error:
        raise ImportError(f"enable_vsa needs diffusers 0.37 or later ({error}): {INSTALL}") from error
    model = getattr(transformer, "_orig_mod", transformer)
    if not isinstance(model, WanTransformer3DModel):
        advice = "others can call tileway.vsa"
        if hasattr(model, "transformer"):
            advice = "pass the pipeline's .transformer"
        elif isinstance(model, nn.Module) and any(isinstance(each, WanTransformer3DModel) for each in model.modules()):
            advice = "call enable_vsa on the model inside, before it is wrapped"
        raise TypeError(f"transformer must be diffusers' WanTransformer3DModel, got {type(model).__name__}: {advice}")
    blocks = [each for each in model.blocks.modules() if isinstance(each._modules.get("attn1"), WanAttention)]
    return model, blocks


def validate_processors(blocks: Sequence[Any]) -> None:
    """The self-attention processors must be ones that VSA can stand in for."""
    for layer, block in enumerate(blocks):
        processor = block.attn1.processor
        if getattr(processor, "_parallel_config", None) is not None:
            raise NotImplementedError(NO_CONTEXT_PARALLELISM)
        if isinstance(processor, nn.Module) and processor.state_dict():
            raise ValueError(
                f"blocks.{layer}.attn1 has a {type(processor).__name__} with weights of its own, which VSA would drop: "
                "give it diffusers' WanAttnProcessor first"
            )


def validate_not_offloaded(block: nn.Module) -> None:
    """Offloading by layer or by group lists a block's weights when it is set up, and would not move later ones."""
    for module in block.modules():
        registry = getattr(module, "_diffusers_hook", None)
        in_groups = registry is not None and registry.get_hook("group_offloading") is not None
        if in_groups or (hasattr(module, "_hf_hook") and any(x.is_meta for x in module.parameters())):
            raise RuntimeError(
                "gates cannot join a model whose weights are offloaded by layer or by group: "
                "call enable_vsa first, and enable the offloading after it"
            )
