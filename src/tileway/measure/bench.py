"""Runs benchmarks in a child process: each contender is checked, then timed, and whatever goes wrong becomes a row."""

from __future__ import annotations

import statistics
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

import tileway
from tileway.measure.accuracy import INT8_ON_HARD_INPUTS
from tileway.measure.cases import Mode, Peer, Workload
from tileway.measure.isolation import Failure, run_isolated
from tileway.measure.rows import Entry, Measurement
from tileway.measure.site import default_device
from tileway.measure.timing import time_call, time_graph, time_host
from tileway.routing import RouteError

_TIMERS = {Mode.GRAPH: time_graph, Mode.HOST: time_host, Mode.HOST_TRAINING: time_host}
_FORWARDS = (Mode.FORWARD, Mode.INT8, Mode.GRAPH, Mode.TRAINING_FORWARD)
# As is usual for attention, a backward counts as 2.5 forwards, whatever it recomputes.
_ARITHMETIC = dict.fromkeys(_FORWARDS, 1.0) | {Mode.BACKWARD: 2.5, Mode.TRAINING: 3.5, Mode.DETERMINISTIC: 3.5}


@dataclass(frozen=True)
class Absent:
    """Stands for the measurement of a peer that cannot run on this machine."""

    reason: str


def run(entries: Sequence[Entry], budget: float, timeout: float) -> Iterator[tuple[Entry, Measurement | Absent]]:
    """Each entry with its measurement, in order, one at a time: nothing else may use the GPU meanwhile."""
    for entry, result in run_isolated(Stopwatch(budget), entries, timeout):
        yield entry, Measurement(message=result.message) if isinstance(result, Failure) else result


class Stopwatch:
    """Measures entries, and keeps a benchmark's inputs until those of the next are needed."""

    def __init__(self, budget: float) -> None:
        self.budget = budget
        self.latest: dict[tuple[str, str, str], Workload] = {}

    def __call__(self, entry: Entry) -> Measurement | Absent:
        if isinstance(entry.contender, Peer) and (reason := entry.contender.why_absent()):
            return Absent(reason)
        # These leave the process sound. Any other error ends it, and the next entry gets a new one.
        try:
            return self.measure(entry, default_device())
        except (WrongResultError, RouteError) as error:
            return Measurement(message=str(error))
        except torch.OutOfMemoryError:
            return Measurement(message="out of memory")

    def measure(self, entry: Entry, device: torch.device) -> Measurement:
        """Checks and times an entry, and raises whatever goes wrong."""
        workload, contender = self._workload(entry, device), entry.contender
        if not isinstance(contender, Peer):
            routes = dict.fromkeys(entry.forced or [entry.op], contender) | dict(entry.pinned)
            is_8_bit = entry.mode is Mode.INT8
            ours = partial(workload.call, precision="int8") if is_8_bit else workload.call
            # The public name also registers the operations.
            contender = Peer(entry.name, ours, partial(tileway.use_route, **routes), is_8_bit=is_8_bit)
        with contender.setting(), _in_mode(entry.timed_mode):
            if entry.route and workload.as_chosen:
                workload = workload.as_chosen(partial(contender.call, **workload.inputs))
            call, checked, output_bytes = _warm_up(contender, workload, entry.timed_mode)
            timing = _TIMERS.get(entry.timed_mode, time_call)(call, device, self.budget)
        measurement = replace(checked, ms=timing.ms, runs=timing.runs, peak_bytes=timing.peak_bytes)
        if workload.flops and not contender.yardstick and entry.mode in _ARITHMETIC:
            measurement = replace(measurement, tflops=workload.flops * _ARITHMETIC[entry.mode] / timing.ms / 1e9)
        if workload.moved_bytes and not contender.yardstick and entry.mode in _FORWARDS:
            measurement = replace(measurement, gbps=workload.moved_bytes / timing.ms / 1e6)
        if timing.peak_bytes is None:
            return measurement
        return replace(measurement, peak_per_output=timing.peak_bytes / output_bytes)

    def _workload(self, entry: Entry, device: torch.device) -> Workload:
        if entry.case not in self.latest:
            self.latest.clear()
            torch.manual_seed(0)
            self.latest[entry.case] = entry.benchmark.prepare(device)
        return self.latest[entry.case]


class WrongResultError(Exception):
    """A contender's result failed its check."""


def _checked(contender: Peer, workload: Workload, out: Tensor) -> Measurement:
    """An output's errors, in a measurement that has no time yet."""
    checked = Measurement(ok=True, exact_share=workload.exact_share)
    if workload.check and not (contender.yardstick or contender.approximates):
        deviation = workload.check(out)
        if contender.is_8_bit:
            deviation = replace(deviation, limit=max(deviation.limit, INT8_ON_HARD_INPUTS))
        if not deviation.ok:
            raise WrongResultError(f"wrong result: {deviation}")
        checked = replace(checked, error=deviation.error)
    if (contender.approximates or workload.head_errors) and not out.isfinite().all():
        raise WrongResultError("wrong result: the output is not finite")
    if workload.head_errors:
        errors = workload.head_errors(out)
        checked = replace(checked, mean_error=statistics.fmean(errors), worst_error=max(errors))
    return checked


def _warm_up(contender: Peer, workload: Workload, mode: Mode) -> tuple[Callable[[], object], Measurement, int]:
    """Run once and check the result. Gives the call to time, the output's errors and the output's size in bytes."""
    arranged = contender.arrange(**workload.inputs)
    inputs = {name: x.detach().requires_grad_(mode.trains and x.is_floating_point()) for name, x in arranged.items()}
    forward = partial(contender.call, **inputs)
    out = forward()
    checked = _checked(contender, workload, out.detach())
    if workload.steps:
        # A step is never taken twice, so no cache of plans can have seen it.
        steps = iter([contender.arrange(**step) for step in workload.steps])
        return lambda: contender.call(**next(steps)), checked, out.nbytes
    if mode is Mode.TRAINING_FORWARD or not mode.trains:
        return forward, checked, out.nbytes

    leaves, upstream = [x for x in inputs.values() if x.requires_grad], torch.randn_like(out)

    def backward(out: Tensor) -> Sequence[Tensor | None]:
        return torch.autograd.grad(out, leaves, upstream, retain_graph=mode is Mode.BACKWARD, allow_unused=True)

    if not all(gradient.isfinite().all() for gradient in backward(out) if gradient is not None):
        raise WrongResultError("wrong result: a gradient is not finite")
    return partial(backward, out) if mode is Mode.BACKWARD else lambda: backward(forward()), checked, out.nbytes


@contextmanager
def _in_mode(mode: Mode) -> Iterator[None]:
    with torch.set_grad_enabled(mode.trains), _deterministic() if mode is Mode.DETERMINISTIC else nullcontext():
        yield


@contextmanager
def _deterministic() -> Iterator[None]:
    """`warn_only` spares us `CUBLAS_WORKSPACE_CONFIG`, without which some releases of torch refuse cuBLAS.

    They also parse that variable anew in every matmul, which would slow the peers that make many.
    """
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*because it uses CuBLAS")
            warnings.filterwarnings("error", ".*does not have a deterministic implementation")
            yield
    finally:
        torch.use_deterministic_algorithms(False)
