"""Finds a target's transformers, their attention layers and blocks, and a pipeline's loops over the steps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import nn

from tileway.integrations.diffusers.host import INSTALL

# Lists of blocks with such a word in their name feed the main stack, and are not counted in it.
_SIDE_STACKS = ("refiner", "vace", "text", "txt", "audio")


class Transformer(NamedTuple):
    model: nn.Module
    prefix: str  # of its layers' names in the report
    layers: dict[str, nn.Module]
    blocks: dict[nn.Module, int]  # the block of each layer that is in one
    block_count: int


def transformers(target: object) -> list[Transformer]:
    """The model itself, or each of a pipeline's transformers once."""
    parts: dict[str, Any] = {"": target}
    if not isinstance(target, nn.Module):
        if not _is_pipeline(target):
            raise TypeError(f"target must be a diffusers pipeline or a transformer, got {type(target).__name__}")
        parts = {f"{name}.": x for name, x in vars(target).items() if "transformer" in name}
    models: dict[nn.Module, str] = {}
    for prefix, part in parts.items():
        if isinstance(part, nn.Module):
            models.setdefault(_unwrapped(part), prefix)
    if not models:
        raise TypeError(f"target is a {type(target).__name__} with no transformer: load it, or pass the model itself")
    return [_searched(model, prefix) for model, prefix in models.items()]


def loops(target: Any) -> list[Any]:
    """The objects whose `progress_bar` counts the steps: a pipeline, or the loops among a modular one's blocks."""
    if isinstance(target, nn.Module):
        return []
    if hasattr(target, "progress_bar"):
        return [target]
    return list(_loops_in(getattr(target, "_blocks", None) or target.blocks))  # `blocks` may be a copy.


def _loops_in(block: Any) -> Iterator[Any]:
    if hasattr(block, "progress_bar"):
        yield block
    for each in getattr(block, "sub_blocks", {}).values():
        yield from _loops_in(each)


def _diffusers() -> Any:
    try:
        import diffusers
    except ImportError as error:
        raise ImportError(f"enable_attention needs diffusers 0.37 or later ({error}): {INSTALL}") from error
    return diffusers


def _is_pipeline(target: object) -> bool:
    return any(isinstance(target, getattr(_diffusers(), name)) for name in ("DiffusionPipeline", "ModularPipeline"))


def _unwrapped(module: nn.Module) -> nn.Module:
    """The model inside the wrappers of torch.compile, PEFT and the like, which have one child."""
    inner = module
    while _diffusers().ModelMixin not in type(inner).__mro__:
        children = list(inner.children())
        if len(children) != 1:
            inner = getattr(module, "_orig_mod", module)
            break
        inner = children[0]
    return inner


def _searched(model: nn.Module, prefix: str) -> Transformer:
    layers = dict(_layers_in(model, ""))
    if not layers:
        raise TypeError(f"target must have attention layers, got a {type(model).__name__} with none")
    stacks = [
        child
        for name, child in model.named_children()
        if isinstance(child, nn.ModuleList) and not any(word in name for word in _SIDE_STACKS)
    ]
    blocks = [block for stack in stacks for block in stack if any(_layers_in(block, ""))]
    indices = {module: index for index, block in enumerate(blocks) for module in block.modules()}
    return Transformer(model, prefix, layers, indices, len(blocks))


def _layers_in(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """The modules that have a processor, and the innermost of those that only have the name of an attention."""
    has_processor = "processor" in vars(module) or "processor" in dict(module.named_children())
    children = () if has_processor else module.named_children()
    inner = [layer for key, child in children for layer in _layers_in(child, f"{name}.{key}" if name else key)]
    if inner:
        yield from inner
    elif has_processor or type(module).__name__.endswith("Attention"):
        yield name, module
