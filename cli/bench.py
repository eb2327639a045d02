"""`tileway bench`."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tileway.cli import bench_plot, bench_report
from tileway.cli.arguments import Json, Op, Timeout, UsageError, check_writable, operations
from tileway.cli.bench_subjects import captured_sweeps, chosen, subjects
from tileway.cli.output import note, print_json, progress, to_json
from tileway.routing import Operation, active_overrides

if TYPE_CHECKING:
    import torch

    from tileway.measure.cases import Benchmark, Peer, Sweep
    from tileway.measure.rows import Entry, Measurement, Row
    from tileway.measure.suites import Suite


def _filter(what: str, example: str) -> object:
    return typer.Option(metavar="WORDS", help=f'Only {what}, as in "{example}". May be repeated.', show_default=False)


def bench(
    op: Op = None,
    shape: Annotated[list[str] | None, _filter("these shapes", "1.3B,14B")] = None,
    values: Annotated[list[str] | None, _filter("these kinds of input", "smooth")] = None,
    mode: Annotated[list[str] | None, _filter("these modes", "forward,forward+backward")] = None,
    contender: Annotated[list[str] | None, _filter("these routes and peers", "cubin,dense")] = None,
    budget: Annotated[float, typer.Option(min=0, max=3600, help="Seconds of timing for each row.")] = 0.25,
    timeout: Timeout = 300,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the JSON here, after each row.")] = None,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also time a sweep, and draw it here.")] = None,
    sweep: Annotated[bool, typer.Option("--sweep", help="Time the sweep of --plot, and nothing else.")] = False,
    inputs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Measure error and time on your own q, k and v instead.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Time production shapes beside PyTorch's own kernels and any installed peer; small shapes on a CPU."""
    if not budget < timeout:
        raise UsageError(f"--budget is {budget:g}, expected less than the --timeout of {timeout}")
    _validate_files(save, plot, inputs)
    named, suites = subjects(op)
    active_overrides()  # An invalid override would fail every row.

    from tileway.measure.cases import cases_of
    from tileway.measure.rows import Row
    from tileway.measure.site import default_device, device_name

    # An entry is one contender on one benchmark in one mode.
    device, swept = default_device(), []
    if inputs is not None:
        swept = _swept(captured_sweeps(op, inputs, device), device)
    elif sweep or plot is not None:
        swept = _swept({each: points(device) for each in named if (points := cases_of(each).sweep)}, device)
        if not swept:
            raise UsageError(f"--sweep: {op} has no sweep" if sweep else f"--plot: {op} has no sweep to draw")
    absent: dict[str, str] = {}
    if sweep or inputs is not None:
        entries, swept = swept, []
    else:
        entries, absent = _production(named, suites, device)
    if entries:  # Otherwise only the rows of absent hosts are left, and no filter hides those.
        _note_skipped_routes(entries, suites, device)
        entries = _filtered(entries, swept, shape, values, mode, contender)

    where = device_name(device)
    unmeasured = [Row(name, "", "", "", "tileway", None, where, message=reason) for name, reason in absent.items()]
    rows = _run(entries, unmeasured, where, budget, timeout, save)
    if as_json:
        print_json([asdict(row) for row in rows])
    else:
        (bench_report.print_rows if inputs is None else bench_report.print_errors)(rows)
    if plot is not None and rows:
        bench_plot.draw([asdict(row) for row in rows], plot)
        note(f"wrote {plot}")
    raise typer.Exit(0 if len(rows) > len(absent) and all(row.ok for row in rows if row.route) else 1)


def _validate_files(save: Path | None, plot: Path | None, inputs: Path | None) -> None:
    if save is not None:
        check_writable("--save", save)
        if inputs is not None and save.resolve() == inputs.resolve():
            raise UsageError(f"--save would overwrite the --inputs, {inputs}")
    if plot is not None:
        bench_plot.validate(plot)


def _production(
    named: Sequence[Operation[Any]], suites: Mapping[str, Suite], device: torch.device
) -> tuple[list[Entry], dict[str, str]]:
    """The entries at production shapes, and why each suite that has none is absent."""
    from tileway.measure.cases import cases_of

    absent = {name: reason for name, suite in suites.items() if (reason := suite.why_absent())}
    entries = [entry for each in named for entry in _entries(each, cases_of(each).benchmarks(device), device)]
    entries += [
        entry._replace(op=name, forced=_having(entry.route, suite.ops))
        for name, suite in suites.items()
        if name not in absent
        for entry in _entries(_leader(name, suites), suite.benchmarks(device), device)
    ]
    return entries, absent


def _leader(name: str, suites: Mapping[str, Suite]) -> Operation[Any]:
    """The operation whose routes are the contenders: in a suite, its first."""
    return operations(suites[name].ops[0] if name in suites else name)[0]


def _swept(sweeps: Mapping[Operation[Any], Sweep], device: torch.device) -> list[Entry]:
    return [
        entry._replace(axis=sweep.axis, x=x)
        for operation, sweep in sweeps.items()
        for x, point in sweep.points.items()
        for entry in _entries(operation, [point], device)
    ]


def _note_skipped_routes(entries: Sequence[Entry], suites: Mapping[str, Suite], device: torch.device) -> None:
    from tileway.measure.site import sort_routes

    leaders = [_leader(name, suites) for name in dict.fromkeys(entry.op for entry in entries)]
    for route, reason in dict.fromkeys(pair for each in leaders for pair in sort_routes(each, device)[1].items()):
        note(f"skipped tileway {route}: {reason}")


def _filtered(
    entries: Sequence[Entry],
    swept: Sequence[Entry],
    shape: list[str] | None,
    values: list[str] | None,
    mode: list[str] | None,
    contender: list[str] | None,
) -> list[Entry]:
    """A sweep that runs beside other entries has shapes and values of its own, so only the last two apply to it."""
    shapes = chosen("--shape", shape, (entry.benchmark.shape for entry in entries))
    kinds = chosen("--values", values, (entry.benchmark.values for entry in entries))
    modes = chosen("--mode", mode, (entry.mode.value for entry in (*entries, *swept)))
    names = chosen("--contender", contender, (entry.name for entry in (*entries, *swept)))
    kept = [entry for entry in entries if entry.benchmark.shape in shapes and entry.benchmark.values in kinds]
    kept = [entry for entry in (*kept, *swept) if entry.mode.value in modes and entry.name in names]
    if not kept:
        raise UsageError("no row matches all of --shape, --values, --mode and --contender")
    return kept


def _entries(operation: Operation[Any], benchmarks: Iterable[Benchmark], device: torch.device) -> list[Entry]:
    """The fast routes, or the others where there are none, and then the peers."""
    from tileway.measure.cases import Mode
    from tileway.measure.rows import Entry
    from tileway.measure.site import sort_routes

    usable, _ = sort_routes(operation, device)
    fast = [route for route in usable if route.is_fast]
    routes: list[str | Peer] = [route.name for route in fast or usable]
    return [
        Entry(operation.name, benchmark, mode, contender)
        for benchmark in benchmarks
        for mode in benchmark.modes
        for contender in routes + [peer for peer in benchmark.peers if mode is Mode.INT8 or not peer.is_8_bit]
    ]


def _having(route: str | None, ops: Sequence[str]) -> tuple[str, ...]:
    """The operations that a route can be forced on. A suite's others keep their default routes."""
    return tuple(op for op in ops if any(each.name == route for each in operations(op)[0].routes))


def _run(
    entries: Sequence[Entry], unmeasured: list[Row], device: str, budget: float, timeout: int, save: Path | None
) -> list[Row]:
    from tileway.measure.bench import Absent, run
    from tileway.measure.rows import distinct, rows_of

    measured: dict[Hashable, Measurement] = {}
    absent, rows, jobs = {}, unmeasured, distinct(entries)
    _save(rows, save)
    with progress(len(jobs)) as advance:
        for entry, result in run(jobs, budget, timeout):
            if isinstance(result, Absent):
                absent[entry.name], outcome = result.reason, "skipped"
            else:
                measured[entry.key] = result
                outcome = f"{result.ms:.4g} ms" if result.ok else f"FAILED: {result.message}"
            advance(f"{', '.join([*entry.case, entry.timed_mode.value, entry.name])}: {outcome}")
            rows = rows_of(entries, measured, device) + unmeasured
            _save(rows, save)
    for name, reason in absent.items():
        note(f"skipped {name}: {reason}")
    return rows


def _save(rows: Sequence[Row], path: Path | None) -> None:
    if path is not None and rows:
        path.write_text(to_json([asdict(row) for row in rows]) + "\n", encoding="utf-8")
