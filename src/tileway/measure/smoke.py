"""Runs each operation's smoke checks on its routes, each in a child process."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

import tileway
from tileway.kernels_triton.common.launch import CompileError
from tileway.measure.accuracy import Deviation
from tileway.measure.cases import Check, cases_of
from tileway.measure.isolation import Failure, run_isolated
from tileway.measure.site import default_device
from tileway.routing import Operation, Route, RouteError, devices, machine, operations, variables

MAX_WORKERS = 16
WORKER_BYTES = 3 * 2**30  # Room on the GPU for a CUDA context, torch's kernels and a check's tensors.


class Trial(NamedTuple):
    """One check on one route. `compiles` says that it is slow the first time."""

    op: str
    route: str
    check: Check
    compiles: bool


@dataclass(frozen=True)
class Refusal:
    """Stands for the result of a check that the route does not take."""

    message: str


Result = Sequence[Deviation] | Refusal | Failure


@dataclass(frozen=True)
class Verdict:
    """`error` is the largest relative L2 error of any full-precision output or gradient, or None if not finite."""

    op: str
    route: str
    ok: bool
    error: float | None
    message: str


def trials_of(operation: Operation[Any], routes: Sequence[Route[Any]]) -> list[Trial]:
    """Every smoke check of an operation on each of these routes."""
    checks = cases_of(operation).smoke
    return [Trial(operation.name, route.name, check, route.triton) for route in routes for check in checks]


def default_workers(device: torch.device) -> int:
    """One child for each core, as far as the GPU has room. On a CPU the checks take less time than starting a child."""
    if device.type != "cuda":
        return 1
    room = int(torch.cuda.get_device_properties(device).total_memory) // WORKER_BYTES
    return max(min(len(os.sched_getaffinity(0)), room, MAX_WORKERS), 1)


def run(trials: Sequence[Trial], timeout: float, workers: int) -> Iterator[tuple[Trial, Result]]:
    """Each trial with its result, as they finish."""
    # The slowest start first: those that compile, and of those the later operations, which are made of the earlier.
    fastest_first = sorted(trials, key=lambda trial: trial.compiles)
    return run_isolated(_run_trial, reversed(fastest_first), timeout, workers)


def verdicts(trials: Sequence[Trial], results: dict[Trial, Result]) -> list[Verdict]:
    """One for each operation and route. A route that takes none of the checks has failed."""
    grouped: dict[tuple[str, str], dict[str, Result]] = {}
    for trial in trials:
        grouped.setdefault((trial.op, trial.route), {})[trial.check.name] = results[trial]
    return [_verdict(op, route, by_check) for (op, route), by_check in grouped.items()]


def _run_trial(trial: Trial) -> Result:
    torch.set_num_threads(1)  # The children already fill the cores.
    torch.manual_seed(0)
    device = default_device()
    try:
        with tileway.use_route(**{trial.op: trial.route}):  # The public name also registers the operations.
            chip = devices.chip_of(device)
            runs = operations()[trial.op].route(trial.route).on(chip)
            faults = machine.lacks(runs, chip, True, variables.snapshot()).faults
            faults = faults or machine.load_faults(runs, chip, device)
            return Refusal("; ".join(faults)) if faults else trial.check.run(device)
    except RouteError as error:
        return outcome_of(error)


def outcome_of(error: RouteError) -> Refusal | Failure:
    """A forced route has failed if its Triton kernel did not compile or load. Otherwise it has refused the call."""
    return Failure(str(error.__cause__)) if isinstance(error.__cause__, CompileError) else Refusal(str(error))


def _verdict(op: str, route: str, results: dict[str, Result]) -> Verdict:
    errors, failures, refusals = [], [], dict[str, list[str]]()
    for name, result in results.items():
        if isinstance(result, Refusal):
            refusals.setdefault(result.message, []).append(name)
        elif isinstance(result, Failure):
            errors.append(math.inf)
            failures.append(f"{name}: {result.message}")
        else:
            errors.append(max(deviation.error for deviation in result if not deviation.is_8_bit))
            failures += [f"{name}: {deviation}" for deviation in result if not deviation.ok]
    if not errors:
        return Verdict(op, route, False, None, "\n".join(["no check ran", *refusals]))
    skipped = (f"{'; '.join(names)}: {reason}" for reason, names in refusals.items())
    lines = failures or [f"{len(errors)} of {len(results)} checks ran", *skipped]
    return Verdict(op, route, not failures, max(errors) if math.isfinite(max(errors)) else None, "\n".join(lines))
