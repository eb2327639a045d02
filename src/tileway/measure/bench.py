"""Runs benchmarks: each contender is checked, then timed, and whatever goes wrong becomes a row."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tileway.measure.cases import Benchmark, Contender, Mode, Workload
from tileway.measure.isolation import Failure
from tileway.measure.rows import Row, compared
from tileway.measure.site import device_name, sort_routes
from tileway.measure.timing import BUDGET_SECONDS, time_call
from tileway.routing import Operation, use_route


class Bench:
    """Times one operation's fast routes (or, with none, the others) and its peers, if `wanted(name)`.

    `absent` gathers why a contender could not take part, by its name.
    """

    def __init__(
        self,
        operation: Operation[Any],
        device: torch.device,
        wanted: Callable[[str], bool] = lambda _: True,
        budget: float = BUDGET_SECONDS,
    ) -> None:
        routes, unusable = sort_routes(operation, device)
        routes = [route for route in routes if route.cubins or route.triton] or routes
        self.op, self.device, self.wanted, self.budget = operation.name, device, wanted, budget
        self.routes = [route.name for route in routes if wanted(_name(route.name))]
        self.absent = {_name(route): why for route, why in unusable.items() if wanted(_name(route))}
        self._peer_rows: dict[tuple[object, ...], Row] = {}

    def run(self, benchmark: Benchmark, modes: Sequence[Mode]) -> Iterator[list[Row]]:
        """The rows of each mode in turn, ours first."""
        try:
            torch.manual_seed(0)
            workload = benchmark.prepare(self.device)
        except Exception as error:  # noqa: BLE001 (a shape too large for this GPU must not cost the other shapes)
            message = f"making the inputs: {Failure.of(error).message}"
            for mode in modes:
                yield [replace(self._blank(benchmark, mode, _name(r), r), message=message) for r in self.routes]
            return
        peers = [peer for peer in workload.peers if self.wanted(peer.name)]
        self.absent.update({peer.name: peer.absent for peer in peers if peer.absent})
        for mode in modes:
            # Ours go first: if a peer poisons the CUDA context, their times are already taken.
            ours = [self._our_row(benchmark, workload, mode, route) for route in self.routes]
            theirs = [self._peer_row(benchmark, workload, mode, peer) for peer in peers if not peer.absent]
            yield [compared(row, theirs, benchmark.targets) for row in ours] + theirs

    def _our_row(self, benchmark: Benchmark, workload: Workload, mode: Mode, route: str) -> Row:
        ours = Contender(_name(route), workload.call, workload.check, partial(use_route, **{self.op: route}))
        return self._measure(self._blank(benchmark, mode, ours.name, route), workload, mode, ours)

    def _peer_row(self, benchmark: Benchmark, workload: Workload, mode: Mode, peer: Contender) -> Row:
        # Peers make no promise of repeatability, so our deterministic pass is held against their ordinary one.
        timed = Mode.TRAINING if mode is Mode.DETERMINISTIC else mode
        key = (peer.name, benchmark.shape, None if peer.oblivious else benchmark.values, timed)
        if key not in self._peer_rows:
            self._peer_rows[key] = self._measure(self._blank(benchmark, timed, peer.name, None), workload, timed, peer)
        return replace(self._peer_rows[key], inputs=benchmark.values, mode=mode.value)

    def _blank(self, benchmark: Benchmark, mode: Mode, contender: str, route: str | None) -> Row:
        return Row(self.op, benchmark.shape, benchmark.values, mode.value, contender, route, device_name(self.device))

    def _measure(self, row: Row, workload: Workload, mode: Mode, contender: Contender) -> Row:
        try:
            with contender.setting(), _in_mode(mode):
                call, error, output_bytes = _warm_up(contender, workload, mode)
                timing = time_call(call, self.device, self.budget)
        except _WrongResultError as wrong:
            return replace(row, message=f"wrong result: {wrong}")
        except torch.OutOfMemoryError:
            return replace(row, message="out of memory")
        except Exception as failure:  # noqa: BLE001 (one contender must not cost the others their turn)
            return replace(row, message=Failure.of(failure).message)
        row = replace(row, ok=True, error=error, ms=timing.ms, runs=timing.runs)
        if timing.peak_bytes is None:
            return row
        return replace(row, peak_bytes=timing.peak_bytes, peak_per_output=timing.peak_bytes / output_bytes)


class _WrongResultError(Exception):
    pass


def _name(route: str) -> str:
    return f"tileway {route}"


def _warm_up(contender: Contender, workload: Workload, mode: Mode) -> tuple[Callable[[], object], float | None, int]:
    """Run once and check the result. Gives the call to time, the output's error and the output's size in bytes."""
    training = mode is not Mode.FORWARD
    inputs = {
        name: x.detach().requires_grad_(training and x.is_floating_point()) for name, x in workload.inputs.items()
    }
    forward = partial(contender.call, **inputs)
    out = forward()
    deviation = contender.check(out.detach()) if contender.check else None
    if deviation and not deviation.ok:
        raise _WrongResultError(deviation)
    error = deviation.error if deviation else None
    if not training:
        return forward, error, out.nbytes

    leaves, upstream = [x for x in inputs.values() if x.requires_grad], torch.randn_like(out)

    def backward(out: Tensor) -> Sequence[Tensor | None]:
        return torch.autograd.grad(out, leaves, upstream, allow_unused=True)

    if not all(gradient.isfinite().all() for gradient in backward(out) if gradient is not None):
        raise _WrongResultError("a gradient is not finite")
    return lambda: backward(forward()), error, out.nbytes


@contextmanager
def _in_mode(mode: Mode) -> Iterator[None]:
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(mode is Mode.DETERMINISTIC)
    try:
        with torch.set_grad_enabled(mode is not Mode.FORWARD):
            yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])
