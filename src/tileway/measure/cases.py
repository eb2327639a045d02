"""What an operation gives to the `routes`, `smoke` and `bench` commands."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal

import torch
from torch import Tensor

from tileway.measure.accuracy import Deviation
from tileway.routing.operation import Operation


@dataclass(frozen=True)
class Check:
    """One small call for `smoke`. `run` makes its inputs on the device, calls the operation and judges the results."""

    name: str
    run: Callable[[torch.device], Sequence[Deviation]]


class Mode(enum.Enum):
    """What is timed. `DETERMINISTIC` is `TRAINING` under `torch.use_deterministic_algorithms(True)`."""

    FORWARD = "forward"
    TRAINING = "forward+backward"
    DETERMINISTIC = "deterministic"


@dataclass(frozen=True)
class Contender:
    """One way to do a benchmark's work: `call(**inputs)`, inside `setting()`.

    `check` judges its result before it is timed. An `oblivious` contender takes as long on any values, so it is timed
    once per shape and mode. `absent` says why it cannot run on this machine.
    """

    name: str
    call: Callable[..., Tensor]
    check: Callable[[Tensor], Deviation] | None = None
    setting: Callable[[], AbstractContextManager[object]] = nullcontext
    oblivious: bool = False
    absent: str = ""


@dataclass(frozen=True)
class Workload:
    """A benchmark's tensors, and who works on them. `call` is the operation itself, timed on each of its routes."""

    inputs: Mapping[str, Tensor]
    call: Callable[..., Tensor]
    check: Callable[[Tensor], Deviation]
    peers: Sequence[Contender]


@dataclass(frozen=True)
class Target:
    """What a route should reach: at least `value` times the speed of the best of `peers`.

    With no peers it bounds memory instead: a peak of at most `value` times the size of the output.
    """

    kind: Literal["bar", "goal"]
    route: str
    mode: Mode
    value: float
    peers: tuple[str, ...] = ()


@dataclass(frozen=True)
class Benchmark:
    """A workload that is built only when its turn comes, named by its shape and by the values of its inputs."""

    shape: str
    values: str
    prepare: Callable[[torch.device], Workload]
    modes: Sequence[Mode] = (Mode.FORWARD,)
    targets: Sequence[Target] = ()


@dataclass(frozen=True)
class Sweep:
    """The benchmarks that `bench --plot` draws, by their place on an axis."""

    axis: str
    points: Mapping[float, Benchmark]


@dataclass(frozen=True)
class Cases:
    """The record that an operation's `cases` module holds under `CASES[operation.name]`.

    `example(dtype, head_dim, seq)` gives the keyword arguments of a typical call, on meta tensors.
    """

    example: Callable[[torch.dtype, int, int], Mapping[str, Any]]
    checks: Sequence[Check]
    benchmarks: Callable[[torch.device], Sequence[Benchmark]]
    sweep: Callable[[torch.device], Sweep] | None = None


def cases_of(operation: Operation[Any]) -> Cases:
    """Import an operation's record."""
    cases: Cases = import_module(operation.cases).CASES[operation.name]
    return cases
