"""`enable_vsa`, and the handle that steers and undoes it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from tileway.integrations.diffusers import checkpoints, host, settings
from tileway.integrations.diffusers.gates import Gates, find, gate_modules, warn_of_unused
from tileway.integrations.diffusers.processor import RopeHook, VsaProcessor
from tileway.integrations.gate_files import GATE, has_gates
from tileway.ops import validate


class VsaHandle:
    """What `enable_vsa` did to a model or a pipeline. That keeps working if this is dropped."""

    def __init__(self, hooks: Sequence[RopeHook]) -> None:
        self._hooks = hooks

    @property
    def sparsity(self) -> float:
        """The share of tiles that a query tile skips. A new value holds from the model's next forward."""
        return self._hooks[0].settings.sparsity

    @sparsity.setter
    def sparsity(self, value: float) -> None:
        sparsity = validate.share("sparsity", value)
        for hook in self._hooks:
            hook.configure(hook.settings._replace(sparsity=sparsity))

    @property
    def precision(self) -> str:
        """Either "full" or "int8". A new value holds from the model's next forward."""
        return self._hooks[0].precision

    @precision.setter
    def precision(self, value: str) -> None:
        validate.choice("precision", value, validate.PRECISIONS)
        for hook in self._hooks:
            hook.precision = value

    def disable(self) -> None:
        """Restore the model. That removes the gates, so save trained ones first. A second call does nothing."""
        for hook in self._hooks:
            hook.remove()

    def __repr__(self) -> str:
        return f"VsaHandle(sparsity={self.sparsity}, precision={self.precision!r})"


def enable_vsa(
    transformer: Any,
    sparsity: float = settings.SPARSITY,
    gates: Gates | None = None,
    tile: Sequence[int] = settings.TILE,
    dense_layers: Iterable[int] = settings.DENSE_LAYERS,
    *,
    precision: str = "full",
) -> VsaHandle:
    """Make a Wan model's self-attention video sparse attention, in place. An error leaves the model as it was.

    `sparsity`, `tile` and `dense_layers` are saved with the model. One that is left out takes the saved value, if any.

    Args:
        transformer: A `diffusers.WanTransformer3DModel`, or a pipeline with one or two.
        sparsity: The share of tiles that a query tile skips, from 0 to 1.
        gates: Where to find `blocks.N.to_gate_compress.{weight,bias}`: "auto" for the checkpoint that the model was
            loaded from, a state dict, a safetensors or GGUF file, a folder or a name on the Hub. "zeros" makes new ones
            for a fine-tuning. Either way they become parameters of the model. With `None` the gate is 0.
        tile: A tile's extents, with a volume of 64, 128 or 256.
        dense_layers: The indices of blocks that skip no tile. They need no gate, but use one that `gates` holds.
        precision: "full", or "int8" to allow 8-bit products, for inference only.
    """
    wans = host.wans(transformer)
    validate.choice("precision", precision, validate.PRECISIONS)
    layers = tuple(dense_layers) if isinstance(dense_layers, Iterator) else dense_layers  # Each model reads them.
    given = {"sparsity": sparsity, "tile": tile, "dense_layers": layers}
    for wan in wans:
        settings.chosen(given, {}, blocks=len(wan.blocks), has_gates=False)  # Raises before any file is read.
        if any(isinstance(block.attn1.processor, VsaProcessor) or hasattr(block, GATE) for block in wan.blocks):
            raise RuntimeError(
                "VSA is already enabled on this model: vsa_handle gives its handle, to set sparsity or call disable()"
            )
        host.validate_processors(wan.blocks)

    prepared = []
    for wan in wans:
        stored, saved = find(gates, wan, is_alone=len(wans) == 1)
        chosen = settings.chosen(given, saved, blocks=len(wan.blocks), has_gates=stored is not None)
        modules = {} if stored is None else gate_modules(stored, wan, chosen.dense_layers)
        warn_of_unused(gates, wan)
        prepared.append((wan, chosen._replace(has_gates=bool(modules)), modules))
    return VsaHandle([RopeHook(wan, chosen, precision, modules) for wan, chosen, modules in prepared])


def vsa_handle(target: Any) -> VsaHandle | None:
    """A handle of a model or pipeline on which VSA is enabled, such as a deep copy of one. Otherwise None."""
    processors = [block.attn1.processor for wan in host.wans(target) for block in wan.blocks]
    hooks = list(dict.fromkeys(each.hook for each in processors if isinstance(each, VsaProcessor)))
    return VsaHandle(hooks) if hooks else None


def trained_for_vsa(target: Any) -> bool:
    """Whether a model or pipeline was loaded from a checkpoint that has gates, or that was saved with VSA enabled."""
    found = [checkpoints.loaded_from(wan.model) for wan in host.wans(target)]
    return any(settings.saved(each.config) or has_gates(each.gate_files) for each in found)
