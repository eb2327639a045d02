"""What both nodes put on a clone. Clones share their modules, so a module is changed only while a forward runs."""

from __future__ import annotations

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from tileway.integrations.comfyui.hook import Options
from tileway.integrations.takeover import Report

_log = logging.getLogger("tileway")


class HookIgnoredError(RuntimeError):
    """A layer that must call the attention hook did not."""


class Patch(ABC):
    """One node's work around each sampler's run and each forward. Both are outside of what ComfyUI compiles."""

    NAME: ClassVar[str]
    WHY_NO_CALL: ClassVar[str]

    def __init__(self, *, is_table_wanted: bool = False) -> None:
        self.report = Report()
        self._table_level = logging.INFO if is_table_wanted else logging.DEBUG
        self._has_run = False
        self._may_recompile = True

    def __deepcopy__(self, memo: object) -> Patch:
        """Early releases deep-copy a model's options with each clone. The hook must count into the wrappers' report."""
        return self

    def clone(self, model: Any) -> Any:
        """A clone of this `ModelPatcher` with the patch, in place of an earlier node's of the same kind."""
        clone = model.clone()
        for kind, wrapper in (("outer_sample", self._around_run), ("apply_model", self._around_forward)):
            clone.remove_wrappers_with_key(kind, self.NAME)
            clone.add_wrapper_with_key(kind, self.NAME, wrapper)
        return clone

    @abstractmethod
    def enter(self, network: nn.Module, latent: Tensor, options: Options, changes: ExitStack) -> None:
        """Prepares one forward. It may edit `options`, and enters into `changes` what must be undone afterwards."""

    def _around_forward(
        self,
        executor: Any,
        x: Tensor,
        t: Tensor,
        c_concat: object = None,
        c_crossattn: object = None,
        control: object = None,
        transformer_options: Options | None = None,
        **conditions: object,
    ) -> Any:
        given = transformer_options or {}

        def forward() -> Any:
            options = dict(given)
            with ExitStack() as changes:
                self.enter(executor.class_obj.diffusion_model, x, options, changes)
                return executor(x, t, c_concat, c_crossattn, control, options, **conditions)

        is_first, self._has_run = not self._has_run, True
        is_compiled = "torch.compile" in given.get("wrappers", {}).get("apply_model", {})
        return self._past_stale_graphs(forward) if is_first and is_compiled and self._may_recompile else forward()

    def _past_stale_graphs(self, forward: Callable[[], Any]) -> Any:
        """ComfyUI's compile node drops every guard on `transformer_options`, so it reuses graphs that lack the hook."""
        with suppress(HookIgnoredError):
            out = forward()
            if self._was_called():
                return out
        _log.info("%s: compiling anew, since the model's graphs were made without this node", self.NAME)
        torch.compiler.reset()
        self.report.reset()
        out = forward()
        self._may_recompile = self._was_called()  # Otherwise the graphs were not the cause.
        return out

    def _was_called(self) -> bool:
        return any(row["tileway"] or row["host"] for row in self.report.rows())

    def _around_run(self, executor: Any, *args: object, **kwargs: object) -> Any:
        self.report.reset()
        self._has_run = False
        samples = executor(*args, **kwargs)
        if self._has_run:
            rows = self.report.rows()
            counts = (sum(row["tileway"] for row in rows), sum(row["sparse"] for row in rows))
            reasons = "; ".join(dict.fromkeys(reason for row in rows for reason in row["reasons"]))
            left = f"; {sum(row['host'] for row in rows)} stayed with ComfyUI for: {reasons}" if reasons else ""
            _log.info("%s: %d attention calls ran on tileway, %d of them sparse%s", self.NAME, *counts, left)
            _log.log(self._table_level, "%s", self.report)
            self.report.warn_if_unused(self.NAME, self.WHY_NO_CALL)
        return samples


@contextmanager
def intercepted(module: nn.Module, around: Callable[..., Any]) -> Iterator[None]:
    """Sends the module's calls to `around(forward, *args, **kwargs)`, keeping a `forward` that another node gave it.

    A forward hook would not do: `torch.compile` does not notice one that comes or goes.
    """
    attributes = vars(module)
    own = attributes.get("forward")
    attributes["forward"] = partial(around, module.forward)
    try:
        yield
    finally:
        if own is None:
            del attributes["forward"]
        else:
            attributes["forward"] = own
