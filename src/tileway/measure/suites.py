"""Benchmarks that an integration offers under its own name, as in `tileway bench NAME`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import torch

from tileway.measure.cases import Benchmark


@dataclass(frozen=True)
class Suite:
    """The record that an integration's `benchmarks` module holds as `SUITE`. That module must import without its host.

    The contenders are the routes of the first of `ops`, and each is forced on all of them. `why_absent()` says why
    the host cannot be used, or is empty.
    """

    ops: tuple[str, ...]
    benchmarks: Callable[[torch.device], Sequence[Benchmark]]
    why_absent: Callable[[], str] = str


def suite_names(package: str) -> list[str]:
    """The subpackages that have a `benchmarks` module. None of them is imported."""
    folders = import_module(package).__path__
    return sorted(path.parent.name for folder in folders for path in Path(folder).glob("*/benchmarks.py"))


def suite_of(package: str, name: str) -> Suite:
    """Import an integration's record."""
    suite: Suite = import_module(f"{package}.{name}.benchmarks").SUITE
    return suite
