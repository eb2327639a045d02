"""What an operation gives to the `routes`, `smoke`, `bench` and `tune` commands.

Smoke checks and benchmarks are sent to child processes, so their functions must pickle: no lambdas, no closures.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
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
    """What is timed. `DETERMINISTIC` is `TRAINING` under `torch.use_deterministic_algorithms(True)`.

    `TRAINING_FORWARD` and `BACKWARD` are the two halves of `TRAINING`. In `FORWARD` nothing requires grad.
    `GRAPH` is a forward inside a CUDA graph, and `HOST` is the time that an eager forward takes to return.
    `HOST_TRAINING` is the time that an eager forward and its backward take to return.
    `INT8` is `FORWARD` with `precision="int8"`.
    """

    FORWARD = "forward"
    TRAINING = "forward+backward"
    DETERMINISTIC = "deterministic"
    TRAINING_FORWARD = "training-forward"
    BACKWARD = "backward"
    GRAPH = "graph"
    HOST = "host"
    HOST_TRAINING = "host+backward"
    INT8 = "int8"

    @property
    def trains(self) -> bool:
        """Whether the inputs require grad."""
        return self not in (Mode.FORWARD, Mode.GRAPH, Mode.HOST, Mode.INT8)


@dataclass(frozen=True)
class Peer:
    """Another way to do a benchmark's work: `call(**inputs)`, inside `setting()`.

    `why_absent()` says why it cannot run on this machine, or is empty. A `yardstick` computes something else, such as
    dense attention, and takes as long on any values: it is not checked, and is timed once for each shape and mode.
    `arrange(**inputs)` gives the inputs that it takes instead, such as another layout of them. That is not timed.
    A peer that `is_8_bit` is held to the looser bound of `precision="int8"`, and competes only in `Mode.INT8`.
    One that `approximates` the work in a way of its own has no oracle, so its result only has to be finite.
    A `caveat` says how its work differs from ours. It completes a sentence that starts with the name.
    """

    name: str
    call: Callable[..., Tensor]
    setting: Callable[[], AbstractContextManager[object]] = nullcontext
    why_absent: Callable[[], str] = str
    yardstick: bool = False
    arrange: Callable[..., Mapping[str, Tensor]] = dict
    is_8_bit: bool = False
    approximates: bool = False
    caveat: str = ""


@dataclass(frozen=True)
class Workload:
    """A benchmark's tensors, the operation's `call(**inputs)`, and the `check` of a result before it is timed.

    The timed calls take `inputs` too, unless there are `steps`: then each timed forward takes the next of those.
    `flops` is the useful arithmetic of one forward, which leaves out padding. A forward that memory bounds gives its
    `moved_bytes` instead: what it writes, and what it reads if it reads each value that it needs once.

    Where each route chooses what to approximate, `as_chosen(run)` gives the workload with the `check`, the `flops` and
    the `exact_share` of query-key pairs that follow from its choice. `run(**options)` is its call on the inputs.
    `head_errors(out)` gives each head's relative L2 error against a result with nothing approximated.
    """

    inputs: Mapping[str, Tensor]
    call: Callable[..., Tensor]
    check: Callable[[Tensor], Deviation] | None = None
    steps: Sequence[Mapping[str, Tensor]] = ()
    flops: float | None = None
    moved_bytes: int | None = None
    exact_share: float | None = None
    as_chosen: Callable[[Callable[..., Any]], Workload] | None = None
    head_errors: Callable[[Tensor], Sequence[float]] | None = None


def nbytes(*tensors: Tensor) -> int:
    """The size of all these tensors."""
    return sum(x.nbytes for x in tensors)


@dataclass(frozen=True)
class Target:
    """What a route should reach. The other fields say what `value` bounds:

    - `peers`: the speed, at least `value` times that of the fastest peer.
    - `peers` and `density`: the TFLOP/s, at least `value` times the fastest peer's. The route does that share of the
      peers' arithmetic.
    - `peers` and `time`: the time, at most `value` times that of the fastest peer.
    - `peers` and `memory`: the peak memory, at most `value` times the lowest peer's.
    - `over`: the speed, at least `value` times the route's own in that mode.
    - `over` and `time`: the time, at most `value` times the route's own in that mode.
    - None of these: in `Mode.HOST` the time, at most `value` microseconds. Otherwise the peak memory, at most `value`
      times the size of the output.
    """

    kind: Literal["bar", "goal"]
    route: str
    mode: Mode
    value: float
    peers: tuple[str, ...] = ()
    over: Mode | None = None
    memory: bool = False
    time: bool = False
    density: float | None = None


def bar_and_goal(
    route: str,
    mode: Mode,
    bar: float,
    goal: float,
    peers: tuple[str, ...] = (),
    *,
    over: Mode | None = None,
    time: bool = False,
    density: float | None = None,
) -> tuple[Target, ...]:
    """Two targets that bound the same quantity."""
    least = Target("bar", route, mode, bar, peers, over, time=time, density=density)
    return least, replace(least, kind="goal", value=goal)


@dataclass(frozen=True)
class Benchmark:
    """A workload that is built only when its turn comes, named by its shape and by the values of its inputs."""

    shape: str
    values: str
    prepare: Callable[[torch.device], Workload]
    peers: Sequence[Peer]
    modes: Sequence[Mode] = (Mode.FORWARD,)
    targets: Sequence[Target] = ()


@dataclass(frozen=True)
class Sweep:
    """The benchmarks that `bench --plot` draws, by their place on an axis."""

    axis: str
    points: Mapping[float, Benchmark]


class InputsError(ValueError):
    """A user's file does not hold inputs that the operation takes."""


@dataclass(frozen=True)
class Cases:
    """The record that a family's `cases` module holds under `CASES[operation.name]`.

    `example(dtype, head_dim, seq)` gives the keyword arguments of a typical call, on meta tensors.
    `tune` times the first benchmark in its modes, or else the first of `tuning(device)` that fits the GPU's memory.
    `captured(path, device)` gives the sweep that `bench --inputs` runs on a user's file, or raises `InputsError`.
    """

    example: Callable[[torch.dtype, int, int], Mapping[str, Any]]
    smoke: Sequence[Check]
    benchmarks: Callable[[torch.device], Sequence[Benchmark]]
    sweep: Callable[[torch.device], Sweep] | None = None
    tuning: Callable[[torch.device], Sequence[Benchmark]] | None = None
    captured: Callable[[Path, torch.device], Sweep] | None = None


def cases_of(operation: Operation[Any]) -> Cases:
    """Import an operation's record."""
    cases: Cases = import_module(operation.cases).CASES[operation.name]
    return cases
