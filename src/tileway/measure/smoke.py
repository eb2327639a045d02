"""Runs an operation's checks on one route."""

from __future__ import annotations

import math
from dataclasses import dataclass
from importlib import import_module
from typing import NamedTuple

import torch

from tileway.measure.accuracy import Deviation
from tileway.measure.cases import cases_of
from tileway.measure.site import default_device
from tileway.routing import RouteError, devices, machine, operations, use_route, variables


class Trial(NamedTuple):
    """What to check. `module` is the operation's `cases`: importing it registers the operation in a new process."""

    op: str
    route: str
    module: str


@dataclass(frozen=True)
class Verdict:
    """`error` is the largest relative L2 error of any output or gradient, or None if it is not a finite number."""

    op: str
    route: str
    ok: bool
    error: float | None
    message: str


def run_trial(trial: Trial) -> Verdict:
    """Run every check that the route takes. A route that takes none has failed."""
    import_module(trial.module)
    operation, device = operations()[trial.op], default_device()
    route, chip = next(r for r in operation.routes if r.name == trial.route), devices.chip_of(device)
    if faults := machine.lacks(route, chip, True, variables.snapshot()).faults or machine.load_faults(route, chip):
        return Verdict(trial.op, trial.route, False, None, "; ".join(faults))

    results: list[tuple[str, Deviation]] = []
    refusals = []
    checks = cases_of(operation).checks
    for check in checks:
        torch.manual_seed(0)
        try:
            with use_route(**{trial.op: trial.route}):
                results += [(check.name, deviation) for deviation in check.run(device)]
        except RouteError as refusal:
            refusals.append(f"{check.name}: {refusal}")
    if not results:
        return Verdict(trial.op, trial.route, False, None, "\n".join(["no check ran", *refusals[:1]]))

    worst = max(deviation.error for _, deviation in results)
    failures = [f"{name}: {deviation}" for name, deviation in results if not deviation.ok]
    lines = failures or [f"{len(checks) - len(refusals)} of {len(checks)} checks ran", *refusals]
    return Verdict(trial.op, trial.route, not failures, worst if math.isfinite(worst) else None, "\n".join(lines))
