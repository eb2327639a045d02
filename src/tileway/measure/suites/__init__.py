"""The benchmarks of the integrations. Each module here is a suite, which `tileway bench NAME` runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pkgutil import iter_modules

import torch

from tileway.measure.cases import Benchmark


@dataclass(frozen=True)
class Suite:
    """The record that a suite's module holds as `SUITE`. That module must import without its host.

    The contenders are the routes of the first of `ops`, and each is forced on all of them. `why_absent()` says why
    the host cannot be used, or is empty.
    """

    ops: tuple[str, ...]
    benchmarks: Callable[[torch.device], Sequence[Benchmark]]
    why_absent: Callable[[], str] = str


def suite_names() -> list[str]:
    """The names of the suites. None of them is imported."""
    return sorted(module.name for module in iter_modules(__path__))


def suite_of(name: str) -> Suite:
    """Import a suite's record."""
    suite: Suite = import_module(f"{__name__}.{name}").SUITE
    return suite
