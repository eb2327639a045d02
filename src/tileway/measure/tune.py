"""Checks and times an operation's fast routes in a child process, and ranks them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tileway.measure.bench import Stopwatch, WrongResultError
from tileway.measure.cases import Benchmark, Mode, cases_of
from tileway.measure.isolation import Failure, run_isolated
from tileway.measure.rows import Entry, Measurement
from tileway.measure.site import default_device, sort_routes
from tileway.measure.smoke import Refusal, outcome_of
from tileway.measure.timing import BUDGET_SECONDS, NOISE
from tileway.routing import Operation, RouteError, devices, plan

TIMEOUT_SECONDS = 300  # for one route in one mode, compiling included


@dataclass(frozen=True)
class OutOfMemory:
    """Stands for the time of a route at a shape that does not fit."""


Result = Measurement | Refusal | OutOfMemory | Failure
Times = Mapping[Mode, float]


@dataclass
class Contest:
    """One operation's fast routes on one benchmark. `smaller` are the benchmarks to try if this one does not fit."""

    operation: Operation[Any]
    device: torch.device
    routes: list[str]
    benchmark: Benchmark
    smaller: Sequence[Benchmark] = ()
    times: dict[str, dict[Mode, float]] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    fits: bool = True

    @property
    def modes(self) -> Sequence[Mode]:
        """The benchmark's, of which a route with no rival needs only the first."""
        modes = [mode for mode in self.benchmark.modes if mode not in (Mode.DETERMINISTIC, Mode.INT8)]
        return modes if len(self.routes) > 1 else modes[:1]

    def entries(self) -> list[Entry]:
        """What is to be timed. A tuned order does not pass on to stages, so they keep their own routes here too."""
        operation, stages = self.operation, self._stage_routes()
        return [Entry(operation.name, self.benchmark, m, r, pinned=stages) for m in self.modes for r in self.routes]

    def add(self, entry: Entry, result: Result) -> None:
        route = str(entry.route)
        if isinstance(result, OutOfMemory):
            self.fits = False
        elif isinstance(result, Measurement):
            self.times.setdefault(route, {})[entry.mode] = result.ms or 0.0
        else:
            (self.refused if isinstance(result, Refusal) else self.failed).setdefault(route, result.message)

    def retry(self) -> Contest | None:
        """The contest to hold instead, if this one did not fit and there is a smaller shape."""
        if self.fits or not self.smaller:
            return None
        return Contest(self.operation, self.device, self.routes, self.smaller[0], self.smaller[1:])

    def ranking(self) -> list[str]:
        """The routes that were right and timed in every mode, best first."""
        timed = [route for route in self.routes if route not in self.failed and route not in self.refused]
        return rank({route: self.times[route] for route in timed}) if self.fits else []

    def order(self) -> list[str]:
        """All fast routes. The ranked ones trade places, one that failed goes last, and the rest stay put."""
        chip, ranking = devices.chip_of(self.device), self.ranking()
        # Routes that are one implementation on this chip were timed once, and move together.
        twins: dict[object, list[str]] = {}
        for route in self.operation.routes:
            if route.is_fast:
                twins.setdefault(route.on(chip), []).append(route.name)
        groups = {names[0]: names for names in twins.values()}
        best = iter(ranking)
        leaders = [next(best) if name in ranking else name for name in groups]
        return [name for leader in sorted(leaders, key=self.failed.__contains__) for name in groups[leader]]

    def _stage_routes(self) -> tuple[tuple[str, str], ...]:
        chip, routes = devices.chip_of(self.device), []
        for stage in (stage.operation for stage in self.operation.stages if not stage.fused):
            call, _ = stage.describe(**cases_of(stage).example(torch.bfloat16, 128, 4096))
            routes.append((stage.name, plan(stage, call, chip, self.device).route))
        return tuple(routes)


def contest_of(operation: Operation[Any], device: torch.device) -> Contest:
    """The contest at the operation's largest shape, among the fast routes that this machine can use."""
    cases, (usable, _) = cases_of(operation), sort_routes(operation, device)
    largest, *smaller = cases.tuning(device) if cases.tuning else cases.benchmarks(device)[:1]
    return Contest(operation, device, [route.name for route in usable if route.is_fast], largest, smaller)


def rank(times: Mapping[str, Times]) -> list[str]:
    """Routes, given in the built-in order, best first. Each moves up past those that it beats."""
    ranking: list[str] = []
    for route, own in times.items():
        place = len(ranking)
        while place and _beats(own, times[ranking[place - 1]]):
            place -= 1
        ranking.insert(place, route)
    return ranking


def _beats(ours: Times, theirs: Times) -> bool:
    """One order serves inference and training, so a route must be faster in some mode and slower in none."""
    pairs = [(_cost(ours, mode), _cost(theirs, mode)) for mode in ours]
    return any(a * (1 + NOISE) < b for a, b in pairs) and not any(a > b * (1 + NOISE) for a, b in pairs)


def _cost(times: Times, mode: Mode) -> float:
    """The host runs ahead of the GPU, so eager calls follow each other at the pace of the slower of the two."""
    return max(times[mode], times.get(Mode.GRAPH, 0)) if mode is Mode.HOST else times[mode]


def run(entries: Sequence[Entry]) -> Iterator[tuple[Entry, Result]]:
    """Each entry with its result, in order, one at a time: nothing else may use the GPU meanwhile."""
    return run_isolated(_Judge(), entries, TIMEOUT_SECONDS)


class _Judge:
    def __init__(self) -> None:
        self.stopwatch = Stopwatch(BUDGET_SECONDS)

    def __call__(self, entry: Entry) -> Result:
        try:
            return self.stopwatch.measure(entry, default_device())
        except torch.OutOfMemoryError:
            return OutOfMemory()
        except WrongResultError as error:
            return Failure(str(error))
        except RouteError as error:
            return outcome_of(error)
