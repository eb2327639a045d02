"""`tileway tune`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tileway.cli.arguments import Json, Op, operations
from tileway.cli.output import Cell, note, print_json, print_table, progress, status
from tileway.routing import Operation, RouteError, active_overrides, devices, overrides, registry, tuned

if TYPE_CHECKING:
    from tileway.measure.tune import Contest

Reset = Annotated[bool, typer.Option("--reset", help="Go back to the built-in order on this GPU. Times nothing.")]


def tune(op: Op = None, as_json: Json = False, reset: Reset = False) -> None:
    """Check and time the fast routes on this GPU, and prefer the fastest from now on."""
    named = operations(op)

    from tileway.measure.site import default_device, sort_routes
    from tileway.measure.tune import contest_of

    device = default_device()
    if devices.chip_of(device).capability is None:
        raise RouteError("there is no GPU to tune: torch sees no NVIDIA GPU")
    gpu = devices.model_of(device)
    if backup := tuned.make_writable():  # A file that cannot take the result should say so before the timing.
        note(f"{tuned.path()} was damaged, and is kept as {backup}")
    if reset:
        removed = tuned.remove(gpu, [operation.name for operation in named])
        note(f"reset {', '.join(removed)} on {gpu}" if removed else f"nothing to reset on {gpu}")
        if as_json:
            print_json([])
        return

    _note_overrides(named)
    for route, reason in dict.fromkeys(pair for each in named for pair in sort_routes(each, device)[1].items()):
        note(f"skipped {route}: {reason}")
    contests = _hold([contest for each in named if (contest := contest_of(each, device)).routes])
    if orders := {contest.operation.name: contest.order() for contest in contests if contest.ranking()}:
        tuned.save(gpu, orders)

    if as_json:
        print_json([row for contest in contests for row in _rows(contest)])
    else:
        for contest in contests:
            _print(contest, gpu)
    for contest in contests:
        _note_mishaps(contest)
    note(f"wrote {tuned.path()}" if orders else f"nothing was tuned: no fast route was timed on {gpu}")
    raise typer.Exit(0 if orders and all(contest.ranking() and not contest.failed for contest in contests) else 1)


def _note_overrides(named: Sequence[Operation[Any]]) -> None:
    """An invalid override raises here, and not once for each route."""
    levels = [{override.op: override} for override in active_overrides()]
    for operation in named:
        if override := overrides.strongest(operation, registry.parents(operation.name), levels):
            note(f"{override.source} forces {override.route} for {operation.name}, which wins over a tuned order")


def _hold(contests: Sequence[Contest]) -> list[Contest]:
    """The contests with their results. Those that do not fit the GPU's memory are held again at a smaller shape."""
    from tileway.measure.rows import Measurement
    from tileway.measure.tune import run

    latest = {contest.operation.name: contest for contest in contests}
    while contests:
        entries = [entry for contest in contests for entry in contest.entries()]
        with progress(len(entries)) as advance:
            for entry, result in run(entries):
                latest[entry.op].add(entry, result)
                outcome = f"{result.ms:.4g} ms" if isinstance(result, Measurement) else "not timed"
                advance(f"{entry.op}, {entry.benchmark.shape}, {entry.mode.value}, {entry.route}: {outcome}")
        contests = [smaller for contest in contests if (smaller := contest.retry())]
        latest |= {contest.operation.name: contest for contest in contests}
    return list(latest.values())


def _rows(contest: Contest) -> Iterator[dict[str, Any]]:
    ranking = contest.ranking()
    for route in (*ranking, *contest.failed):
        ms = contest.times[route][contest.modes[0]] if route in ranking else None
        yield {"op": contest.operation.name, "route": route, "ms": ms, "chosen": route in ranking[:1]}


def _print(contest: Contest, gpu: str) -> None:
    modes, lines = contest.modes, list[Sequence[Cell]]()
    for row in _rows(contest):
        route = row["route"]
        times = ("" if row["ms"] is None else f"{contest.times[route][mode]:.4g}" for mode in modes)
        lines.append([route, *times, status(row["ms"] is not None, "chosen" if row["chosen"] else "")])
    numbers = [f"{mode.value}, ms" for mode in modes]
    if lines:
        title = f"{contest.operation.name}, {contest.benchmark.shape}, on {gpu}"
        print_table(("route", *numbers, "result"), lines, title=title, numbers=numbers)


def _note_mishaps(contest: Contest) -> None:
    op = contest.operation.name
    if not contest.fits:
        note(f"{op} was not tuned: {contest.benchmark.shape} does not fit the GPU's free memory")
    for route, reason in contest.refused.items():
        note(f"skipped {route} for {op}: {reason}")
    for route, reason in contest.failed.items():
        note(f"{route} failed on {op}: {reason}")
