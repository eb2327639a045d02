"""What an enabled pipeline, model and layer know, and what they do when a call arrives.

None of this refers to the pipeline, so that a model can be copied and pickled without it.
"""

from __future__ import annotations

import inspect
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from tileway.integrations import takeover
from tileway.integrations.diffusers.any_model import compiled
from tileway.integrations.diffusers.any_model.text import text_of
from tileway.routing import RouteWarning

NAME = "enable_attention"
NO_SDPA = "no call of SDPA: another attention backend ran, or a cache"
_NO_CALL = "the pipeline ran no layer that was enabled, so its transformer may have been replaced"
_NO_STEPS = (
    "the model was called outside the steps of the pipeline that was enabled, so dense_until does not hold. "
    "Another pipeline that shares the model needs disable() and an enable_attention of its own"
)
_SCATTERED = (
    "context parallelism scatters this model's text tokens over the sequence, so its attention runs with no sparsity"
)


@dataclass(eq=False)
class Run:
    total: int
    done: int = 0


class Control:
    """What the models of one `enable_attention` share."""

    def __init__(self, settings: takeover.Settings, *, has_steps: bool) -> None:
        self.settings, self.has_steps, self.report = settings, has_steps, takeover.Report()
        self.run: Run | None = None
        self.models = 0  # how many are still enabled
        self.was_called = False
        self._said: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"run": None}

    @property
    def is_enabled(self) -> bool:
        return self.models > 0

    def progress(self) -> float | None:
        if self.run is not None:
            return self.run.done / self.run.total
        if self.has_steps and self.settings.sparsity and self.settings.dense_until:
            self.say_once(_NO_STEPS)
        return None

    def end(self, run: Run, *, is_complete: bool) -> None:
        if self.run is run:
            self.run = None
            if is_complete and self.is_enabled:
                self.report.warn_if_unused(NAME, None if self.was_called else _NO_CALL)

    def say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warnings.warn(f"{NAME}: {message}", RouteWarning, stacklevel=2)


class Model(compiled.Addressed):
    """One transformer. Its hooks note where each forward's text is, and end a run that is only one forward."""

    def __init__(self, control: Control, module: nn.Module, blocks: int) -> None:
        super().__init__()
        self.control, self.blocks, self.text = control, blocks, text_of(module)
        self.addresses: list[Tensor] = []  # its layers'
        # It is a tensor, since torch.compile would make a graph for each value of an integer.
        self.marker: Tensor | None = None
        self.has_used_cache = False  # in this forward
        self._latest_end: tuple[Tensor, int] | None = None
        self._parameters = _parameters_of(module)
        self._hooks = [module.register_forward_hook(self._after)]
        if self.text.length_from or self.text.end_from:
            self._hooks.append(module.register_forward_pre_hook(self._before, with_kwargs=True))
        control.models += 1

    def unhook(self) -> None:
        self.control.models -= bool(self._hooks)
        while self._hooks:
            self._hooks.pop().remove()

    def _before(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = by_name(self._parameters, args, kwargs).get(self.text.length_from or self.text.end_from)
        self.marker = x.new_empty((x.shape[1], 0)) if x is not None and self.text.length_from else x

    def _after(self, *_: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            compiled.end_forward(self.address, self.addresses)
        else:
            self.end_forward()

    def end_forward(self) -> None:
        self.control.was_called = True
        if self.control.run is None and not self.has_used_cache:
            self.control.report.warn_if_unused(NAME)
        self.has_used_cache = False

    def text_tokens(self, marker: Tensor | None) -> int:
        """How many tokens of text the layers get as part of their one input."""
        if marker is None or self.text.length_from or not len(marker):
            return 0 if marker is None else len(marker)
        if self._latest_end is None or self._latest_end[0] is not marker:  # A run keeps its indices, so it syncs once.
            self._latest_end = marker, int(marker.max()) + 1
        return self._latest_end[1]


class Layer(compiled.Addressed):
    """One attention layer. Its methods run at the time of the call, also inside a compiled graph."""

    def __init__(self, model: Model, module: nn.Module, block: int | None, tally: takeover.Tally) -> None:
        super().__init__()
        self.model, self.block, self.tally, self.parameters = model, block, tally, _parameters_of(module)
        model.addresses.append(self.address)

    def leave(self, reason: str) -> None:
        self.tally.leave(reason)
        if reason == NO_SDPA and self.tally.taken:
            self.model.has_used_cache = True

    def attend(self, call: takeover.Call, joined: int, marker: Tensor | None, is_scattered: bool) -> Tensor:
        """`joined` is how many tokens of text the layer itself has added to its input."""
        model, control = self.model, self.model.control
        sparsity = control.settings.sparsity_at(control.progress(), self.block, model.blocks)
        if sparsity and is_scattered:
            control.say_once(_SCATTERED)
            sparsity = 0.0
        tokens = (joined or model.text_tokens(marker)) if sparsity else 0
        prefix, suffix = tokens * model.text.is_first, tokens * model.text.is_last
        return takeover.attend(call, control.settings, self.tally, sparsity, prefix, suffix)


def by_name(parameters: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return {**dict(zip(parameters[: len(args)], args[: len(parameters)], strict=True)), **kwargs}


def _parameters_of(module: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(module).forward).parameters)[1:]
