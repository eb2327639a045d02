"""`enable_attention`, and the handle that steers it, reports on it and undoes it."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from tileway.integrations.diffusers.any_model import interception, search, steps
from tileway.integrations.diffusers.any_model.state import Control, Layer, Model
from tileway.integrations.takeover import Row, Settings


class AttentionHandle:
    """What `enable_attention` did to a model or a pipeline. That keeps working if this is dropped."""

    def __init__(self, target: Any, transformers: Sequence[search.Transformer], control: Control) -> None:
        self._loops, self._transformers, self._control = search.loops(target), transformers, control

    @property
    def precision(self) -> str:
        """Either "full" or "int8". A new value holds from the next attention call."""
        return self._control.settings.precision

    @precision.setter
    def precision(self, value: str) -> None:
        self._control.settings = replace(self._control.settings, precision=value)

    @property
    def sparsity(self) -> float:
        """The share of key blocks that are only summarised. A new value holds from the next attention call."""
        return self._control.settings.sparsity

    @sparsity.setter
    def sparsity(self, value: float) -> None:
        self._control.settings = replace(self._control.settings, sparsity=value)

    def report(self) -> list[Row]:
        """A row for each attention layer, with its calls since `enable_attention` or `reset`."""
        return self._control.report.rows()

    def reset(self) -> None:
        """Sets the report's counts to zero and forgets its errors, as before trying another setting."""
        self._control.report.reset()

    def disable(self) -> None:
        """Restores the model and the pipeline. The report stays. A second call does nothing."""
        for loop in self._loops:
            steps.unwatch(loop, self._control)
        for transformer in self._transformers:
            for module in transformer.layers.values():
                if (layer := interception.layer_of(module)) and layer.model.control is self._control:
                    layer.model.unhook()
                    interception.unwatch(module)

    def __repr__(self) -> str:
        return f"precision={self.precision!r}, sparsity={self.sparsity}\n{self._control.report}"


def enable_attention(
    target: Any,
    *,
    precision: str = "full",
    sparsity: float = 0.0,
    dense_until: float = 0.2,
    dense_layers: Iterable[int] = (0,),
    min_tokens: int = 4096,
    measure: bool = False,
) -> AttentionHandle:
    """Run a model's attention on `tileway.attention`, in place. An error leaves the model as it was.

    A call that tileway cannot run fast stays with the model's own attention, and the handle's report says why.

    Args:
        target: A pipeline, for all its transformers, or one transformer.
        precision: "full", or "int8" to allow 8-bit products.
        sparsity: The share of key blocks that a block of queries only summarises, in `[0, 1)`.
        dense_until: This share of each run's first steps has no sparsity. A bare transformer has no steps.
        dense_layers: The indices of blocks that never have sparsity. Negative ones count from the end.
        min_tokens: A call with fewer queries or keys stays with the model, as cross-attention does.
        measure: Also compare a sample of each call's rows with exact attention, for the report.
    """
    settings = Settings(precision, sparsity, dense_until, dense_layers, min_tokens, measure)
    transformers = search.transformers(target)
    for transformer in transformers:
        settings.validate_layers(max(transformer.block_count, 1))
    if _controls(transformers):
        raise RuntimeError(
            "enable_attention was already called on this model: attention_handle gives its handle, "
            "to set precision and sparsity or to call disable()"
        )

    loops = search.loops(target)
    control = Control(settings, has_steps=bool(loops))
    for transformer in transformers:
        model = Model(control, transformer.model, transformer.block_count)
        for name, module in transformer.layers.items():
            tally = control.report.tally(transformer.prefix + name)
            interception.watch(module, Layer(model, module, transformer.blocks.get(module), tally))
    for loop in loops:
        steps.watch(loop, control)
    return AttentionHandle(target, transformers, control)


def attention_handle(target: Any) -> AttentionHandle | None:
    """A handle of a model or pipeline on which `enable_attention` was called, or of a copy of one. Otherwise None."""
    transformers = search.transformers(target)
    controls = _controls(transformers)
    if len(controls) > 1:
        raise ValueError("target's transformers were enabled one by one, so each has its own handle: pass one of them")
    return AttentionHandle(target, transformers, controls[0]) if controls else None


def _controls(transformers: Sequence[search.Transformer]) -> list[Control]:
    layers = [interception.layer_of(module) for each in transformers for module in each.layers.values()]
    return list(dict.fromkeys(layer.model.control for layer in layers if layer))
