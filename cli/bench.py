"""`tileway bench`."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from tileway.cli import bench_plot, bench_tables
from tileway.cli.arguments import Json, Op, UsageError, operations
from tileway.cli.output import note, print_json, progress_bar
from tileway.routing import active_overrides

if TYPE_CHECKING:
    from tileway.measure.bench import Bench
    from tileway.measure.cases import Benchmark, Mode
    from tileway.measure.rows import Row


class _Job(NamedTuple):
    bench: Bench
    benchmark: Benchmark
    modes: Sequence[Mode]


def _filter(help_text: str) -> object:
    return typer.Option(metavar="WORDS", help=f"{help_text} May be repeated.", show_default=False)


def bench(
    op: Op = None,
    only: Annotated[list[str] | None, _filter('Only the cases with all these words, as in "14B forward".')] = None,
    contender: Annotated[list[str] | None, _filter('Only the contenders with all these words, as in "cubin".')] = None,
    budget: Annotated[float, typer.Option(min=0, max=3600, help="Seconds of timing for each row.")] = 0.25,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also time a sweep, and draw it here.")] = None,
    as_json: Json = False,
) -> None:
    """Time production shapes beside PyTorch's own kernels and any installed peer; small shapes on a CPU."""
    if plot is not None:
        bench_plot.check(plot)
    chosen = operations(op)
    active_overrides()  # An invalid override would fail every row.
    # Some releases of torch refuse cuBLAS in deterministic mode without this. It is their default size on Hopper.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    from tileway.measure.bench import Bench
    from tileway.measure.cases import cases_of
    from tileway.measure.site import default_device

    device = default_device()
    jobs, sweeps, absent = [], {}, []
    for operation in chosen:
        cases, runner = cases_of(operation), Bench(operation, device, partial(_matches, contender), budget)
        absent.append(runner.absent)
        jobs += [_job(runner, benchmark, partial(_matches, only)) for benchmark in cases.benchmarks(device)]
        if plot is not None and cases.sweep:
            sweeps[operation.name] = sweep = cases.sweep(device)
            jobs += [_Job(runner, point, point.modes) for point in sweep.points.values()]
    if plot is not None and not sweeps:
        raise UsageError(f"--plot: {op} has no sweep to draw")
    if not any(job.modes for job in jobs):
        labels = (_label(job, mode) for job in jobs for mode in job.benchmark.modes)
        raise UsageError("\n  ".join(["--only matches no case. The cases are", *labels]))

    rows = _run([job for job in jobs if job.modes])
    for name, reason in dict.fromkeys(entry for entries in absent for entry in entries.items()):
        note(f"skipped {name}: {reason}")
    if not rows:
        raise UsageError("--contender matches no contender that runs here. Leave it out to see them all")
    if as_json:
        print_json([asdict(row) for row in rows])
    else:
        bench_tables.print_rows(rows)
    if plot is not None:
        bench_plot.draw(plot, sweeps, rows)
        note(f"wrote {plot}")
    raise typer.Exit(0 if all(row.ok for row in rows if row.route) else 1)


def _matches(filters: Sequence[str] | None, label: str) -> bool:
    """Whether the label has all the words of some filter."""

    def words(text: str) -> set[str]:
        return set(text.lower().replace(",", " ").split())

    return not filters or any(words(text) <= words(label) for text in filters)


def _job(runner: Bench, benchmark: Benchmark, wanted: Callable[[str], bool]) -> _Job:
    job = _Job(runner, benchmark, benchmark.modes)
    return job._replace(modes=[mode for mode in job.modes if wanted(_label(job, mode))])


def _label(job: _Job, mode: Mode) -> str:
    return f"{job.bench.op}, {job.benchmark.shape}, {job.benchmark.values}, {mode.value}"


def _run(jobs: Sequence[_Job]) -> list[Row]:
    rows = []
    # What a peer prints must not end up in the JSON.
    with progress_bar() as progress, redirect_stdout(sys.stderr):
        task = progress.add_task("", total=sum(len(job.modes) for job in jobs))
        for job in jobs:
            progress.update(task, description=f"{job.bench.op}, {job.benchmark.shape}, {job.benchmark.values}")
            for of_one_mode in job.bench.run(job.benchmark, job.modes):
                rows += of_one_mode
                progress.advance(task)
    return rows
