"""Finds diffusers and its Wan model, and refuses the states of that model in which VSA would go wrong."""

from __future__ import annotations

import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

COMPONENTS = ("transformer", "transformer_2")  # Wan 2.2's larger models have both.
INSTALL = "pip install 'diffusers>=0.37'"
NO_CONTEXT_PARALLELISM = (
    "enable_vsa does not support diffusers' context parallelism, which leaves each rank a part of the video: "
    "use one of the two, or build the layer from tileway.vsa and tileway.distributed.ulysses"
)


class Wan(NamedTuple):
    """A model and its blocks, without the wrappers that compiling or checkpointing may have put around them."""

    model: Any
    blocks: list[Any]
    component: str | None  # its name in the pipeline, if one was given


def wans(target: object) -> list[Wan]:
    """The model itself, or a pipeline's models."""
    try:
        from diffusers.models.transformers.transformer_wan import WanAttention, WanTransformer3DModel
    except ImportError as error:
        raise ImportError(f"enable_vsa needs diffusers 0.37 or later ({error}): {INSTALL}") from error
    parts = [] if isinstance(target, nn.Module) else [(name, getattr(target, name, None)) for name in COMPONENTS]
    given: list[tuple[str | None, Any]] = [(name, part) for name, part in parts if part is not None]
    found: list[Wan] = []
    for component, part in given or [(None, target)]:
        model = getattr(part, "_orig_mod", part)
        if not isinstance(model, WanTransformer3DModel):
            advice = "enable_attention takes any model, and others can call tileway.vsa"
            if isinstance(model, nn.Module) and any(isinstance(x, WanTransformer3DModel) for x in model.modules()):
                advice = "call enable_vsa on the model inside, before it is wrapped"
            raise TypeError(
                "transformer must be a Wan pipeline or diffusers' WanTransformer3DModel, "
                f"got {type(model).__name__}: {advice}"
            )
        blocks = [each for each in model.blocks.modules() if isinstance(each._modules.get("attn1"), WanAttention)]
        if all(model is not other.model for other in found):
            found.append(Wan(model, blocks, component))
    return found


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


def validate_takes_parameters(wan: Wan) -> None:
    """Nothing may have listed the model's parameters yet, since it would overlook the gates."""
    for block in wan.blocks:
        _validate_not_offloaded(block)
    if torch.distributed.is_available() and torch.distributed.is_initialized() and _is_distributed(wan.model):
        raise RuntimeError(
            "gates cannot join a model that is already under FSDP or DDP, which would not average their gradients: "
            "call enable_vsa first, and fully_shard or the wrapper after it"
        )


def _is_distributed(model: nn.Module) -> bool:
    from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

    kinds, modules = (FSDPModule, FullyShardedDataParallel, nn.parallel.DistributedDataParallel), set(model.modules())
    if any(isinstance(module, kinds) for module in modules):
        return True
    # A module has no link to the wrappers around it, so they are sought among all objects that are alive.
    gc.collect()
    wrappers = [each for each in gc.get_objects() if issubclass(type(each), kinds)]
    return any(not modules.isdisjoint(wrapper.modules()) for wrapper in wrappers)


def _validate_not_offloaded(block: nn.Module) -> None:
    """Offloading by layer or by group lists a block's weights when it is set up, and would not move later ones."""
    for module in block.modules():
        registry = getattr(module, "_diffusers_hook", None)
        in_groups = registry is not None and registry.get_hook("group_offloading") is not None
        if in_groups or (hasattr(module, "_hf_hook") and any(x.is_meta for x in module.parameters())):
            raise RuntimeError(
                "gates cannot join a model whose weights are offloaded by layer or by group: "
                "call enable_vsa first, and enable the offloading after it"
            )
