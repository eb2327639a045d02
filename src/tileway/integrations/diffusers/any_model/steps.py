"""Follows a pipeline's steps through its progress bar, whether or not that is shown.

Every denoising loop opens a bar with the steps that it will really take, and advances it once a step. So this holds for
any scheduler, for guidance that calls the model twice, and for schedules that start in the middle.
"""

from __future__ import annotations

from collections.abc import Iterator, Sized
from typing import Any

from tileway.integrations.diffusers.any_model.state import Control, Run

_METHOD = "progress_bar"


def watch(loop: Any, control: Control) -> None:
    setattr(loop, _METHOD, _Opener(loop, control))


def unwatch(loop: Any, control: Control) -> None:
    opener = vars(loop).get(_METHOD)
    if isinstance(opener, _Opener) and opener.control is control:
        delattr(loop, _METHOD)
        if opener.replaced is not None:
            setattr(loop, _METHOD, opener.replaced)


class _Opener:
    """Stands in for the method `progress_bar` of one object."""

    def __init__(self, loop: Any, control: Control) -> None:
        self.loop, self.control, self.replaced = loop, control, vars(loop).get(_METHOD)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        opened = (self.replaced or getattr(type(self.loop), _METHOD).__get__(self.loop))(*args, **kwargs)
        given = dict(zip(("iterable", "total"), args, strict=False)) | kwargs
        total = len(given["iterable"]) if isinstance(given.get("iterable"), Sized) else given.get("total")
        return _Bar(opened, self.control, int(total)) if total and self.control.is_enabled else opened


class _Bar:
    """A progress bar whose life is one run."""

    def __init__(self, shown: Any, control: Control, total: int) -> None:
        self._shown, self._control = shown, control
        self._run = control.run = Run(total)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shown, name)

    def __enter__(self) -> _Bar:
        self._entered, self._shown = self._shown, self._shown.__enter__()
        return self

    def __exit__(self, kind: object, *rest: object) -> Any:
        try:
            return self._entered.__exit__(kind, *rest)
        finally:
            self._control.end(self._run, is_complete=kind is None)

    def __iter__(self) -> Iterator[Any]:
        try:
            for step in self._shown:
                yield step
                self._advance(1)
        finally:
            self._control.end(self._run, is_complete=False)

    def update(self, n: int = 1) -> Any:
        self._advance(n)
        return self._shown.update(n)

    def _advance(self, steps: int) -> None:
        self._run.done += steps
        if self._run.done >= self._run.total:
            self._control.end(self._run, is_complete=True)
