"""`TilewayAttention`: the override that decides each call, and the step and block that it decides by."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tileway.integrations.comfyui.hook import HOOK, Options, read_request, unboxed
from tileway.integrations.comfyui.models import blocks_of, mask_source, text_tokens
from tileway.integrations.comfyui.padding import Padding
from tileway.integrations.comfyui.patch import Patch, intercepted
from tileway.integrations.takeover import FLOAT_MASK, Settings, attend, obstacle

_POSITION = "tileway_position"
_NO_BLOCK = "other"


def with_attention(model: Any, settings: Settings) -> Any:
    network = model.get_model_object("diffusion_model")
    if blocks := blocks_of(network):
        settings.validate_layers(len(blocks))
    elif settings.sparsity and settings.dense_layers:
        warnings.warn(
            f"TilewayAttention finds no list of blocks in {type(network).__name__}, so dense_layers holds only where "
            "the model tells ComfyUI a block_index",
            stacklevel=3,
        )
    previous = model.model_options.get("transformer_options", {}).get(HOOK)
    override = Override(settings, previous.previous if isinstance(previous, Override) else previous)
    clone = override.clone(model)
    clone.model_options.setdefault("transformer_options", {})[HOOK] = override
    return clone


@dataclass
class _Position:
    """Where one forward is. ComfyUI's own `block_index` is missing in some models, and starts anew in each list."""

    progress: float | None
    blocks: int = 0
    padding: Padding | None = None
    mask_source: Tensor | None = None
    block: int | None = None
    layer: str = _NO_BLOCK
    text: tuple[int, int] = (0, 0)


class Override(Patch):
    """The hook. A call that tileway does not take goes to the override that was there before, or to ComfyUI."""

    NAME = "TilewayAttention"
    WHY_NO_CALL = "a later node replaced the attention override (put this node after it), or the model ignores it"

    def __init__(self, settings: Settings, previous: Callable[..., Any] | None) -> None:
        super().__init__(is_table_wanted=settings.measure)
        self.settings = settings
        self.previous = previous

    # ComfyUI's compile node drops every guard on `transformer_options`, so a graph would keep its first step's choice.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, func: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args = unboxed(args)
        request = read_request(*args, **kwargs)
        at = self._position(request.options)
        call, tally = request.call, self.report.tally(at.layer)
        reason = obstacle(call, self.settings.min_tokens)
        if reason == FLOAT_MASK and at.padding and not request.obstacle:
            call = at.padding.with_bool_mask(call, at.mask_source)
            reason = obstacle(call, self.settings.min_tokens)
        if reason := reason or request.obstacle:
            tally.leave(reason)
            return func(*args, **kwargs) if self.previous is None else self.previous(func, *args, **kwargs)
        sparsity = self.settings.sparsity_at(at.progress, at.block, at.blocks)
        return request.answer(attend(call, self.settings, tally, sparsity, *at.text))

    def enter(self, network: nn.Module, latent: Tensor, options: Options, changes: ExitStack) -> None:
        blocks = blocks_of(network)
        position = options[_POSITION] = _Position(self._progress(options), len(blocks), Padding())
        for index, (name, block) in enumerate(blocks.items()):
            changes.enter_context(intercepted(block, partial(_in_block, position, index, name, block)))

    def _position(self, options: Options) -> _Position:
        """A model whose blocks were not found, and a call from outside a forward, have only what ComfyUI says."""
        position: _Position = options.get(_POSITION) or _Position(self._progress(options))
        if position.blocks:
            return position
        block = None if options.get("block_type") == "single" else options.get("block_index")
        layer = _NO_BLOCK if block is None else f"block {block}"
        return replace(position, blocks=options.get("total_blocks", 0), block=block, layer=layer)

    def _progress(self, options: Options) -> float | None:
        """The share of the sampler's steps that are done. It waits for the GPU, so it is found only if it matters."""
        sigmas, schedule = options.get("sigmas"), options.get("sample_sigmas")
        if not (self.settings.sparsity and self.settings.dense_until) or sigmas is None or schedule is None:
            return None
        starts = schedule[:-1]  # Some samplers also evaluate the model between two steps, so the nearest one counts.
        return int((starts - sigmas.flatten()[0].to(starts)).abs().argmin()) / len(starts)


# Dynamo skips this frame, which differs for each block, and still compiles the block's own.
@torch.compiler.disable(recursive=False)  # type: ignore[no-untyped-call, untyped-decorator]
def _in_block(
    position: _Position,
    index: int,
    name: str,
    block: nn.Module,
    forward: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    _enter_block(position, index, name, block, args, kwargs)
    try:
        return forward(*args, **kwargs)
    finally:
        position.block, position.layer, position.mask_source = None, _NO_BLOCK, None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _enter_block(
    position: _Position, index: int, name: str, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> None:
    position.block, position.layer, position.mask_source = index, name, mask_source(block, args, kwargs)
    position.text = text_tokens(block, args, kwargs) or position.text
