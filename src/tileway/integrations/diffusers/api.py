"""`enable_vsa`, and the handle that steers and undoes it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from tileway.integrations.diffusers import host
from tileway.integrations.diffusers.gates import GATE, Gates, gate_modules
from tileway.integrations.diffusers.processor import RopeHook, VsaProcessor
from tileway.ops import validate
from tileway.ops.block_sparse.tiling import checked_tiling


class VsaHandle:
    """What `enable_vsa` did to a model. The model keeps working if this is dropped."""

    def __init__(self, rope: nn.Module, hook: RopeHook, gates: Mapping[int, nn.Module]) -> None:
        self._hook = hook
        self._registration = rope.register_forward_hook(hook)
        for layer, processor in enumerate(hook.processors):
            processor.block.attn1.set_processor(processor)
            if layer in gates:
                processor.block.add_module(GATE, gates[layer])

    @property
    def sparsity(self) -> float:
        """The share of tiles that a query tile skips. A new value holds from the model's next forward."""
        return self._hook.sparsity

    @sparsity.setter
    def sparsity(self, value: float) -> None:
        self._hook.sparsity = _valid_sparsity(value)

    def disable(self) -> None:
        """Restore the model. That removes the gates, so save trained ones first. A second call does nothing."""
        self._registration.remove()
        while self._hook.processors:
            processor = self._hook.processors.pop()
            if processor.block.attn1.processor is processor:
                processor.block.attn1.set_processor(processor.dense)
            if processor.is_gated:
                delattr(processor.block, GATE)


def enable_vsa(
    transformer: nn.Module,
    sparsity: float = 0.8,
    gates: Gates | None = None,
    tile: Sequence[int] = (4, 4, 4),
    dense_layers: Iterable[int] = (),
) -> VsaHandle:
    """Make a Wan model's self-attention video sparse attention, in place. An error leaves the model as it was.

    Args:
        transformer: A `diffusers.WanTransformer3DModel`, such as `pipe.transformer`.
        sparsity: The share of tiles that a query tile skips, from 0 to 1.
        gates: Where to find `blocks.N.to_gate_compress.{weight,bias}`: a state dict, a safetensors file or a folder of
            shards. `"zeros"` makes new ones for a fine-tuning. Either way they become parameters of the model. With
            `None` the gate is 0.
        tile: A tile's extents, with a volume of 64, 128 or 256.
        dense_layers: The indices of blocks that skip no tile. They need no gate, but use one that `gates` holds.
    """
    model, blocks = host.wan_model(transformer)
    sparsity = _valid_sparsity(sparsity)
    tile = checked_tiling((1, 1, 1), tile, ()).box
    dense = _valid_layers(dense_layers, len(blocks))
    if any(isinstance(block.attn1.processor, VsaProcessor) or hasattr(block, GATE) for block in blocks):
        raise RuntimeError("VSA is already enabled on this model: set sparsity on its handle, or call disable() first")
    host.validate_processors(blocks)
    modules = {} if gates is None else gate_modules(gates, blocks, dense)
    processors = [
        VsaProcessor(block, tile, is_gated=layer in modules, is_sparse=layer not in dense)
        for layer, block in enumerate(blocks)
    ]
    return VsaHandle(model.rope, RopeHook(sparsity, processors), modules)


def _valid_sparsity(value: Any) -> float:
    sparsity = validate.number("sparsity", value)
    if not 0 <= sparsity <= 1:
        raise ValueError(f"sparsity must lie in [0, 1], got {sparsity}")
    return sparsity


def _valid_layers(layers: Any, count: int) -> set[int]:
    if not isinstance(layers, Iterable):
        raise TypeError(f"dense_layers must be a collection of block indices, got {type(layers).__name__}")
    indices = validate.integers("dense_layers", tuple(layers), least=-count)
    if any(index >= count for index in indices):
        raise ValueError(f"dense_layers must be below {count}, the model's number of blocks, got {indices}")
    return {index % count for index in indices}
