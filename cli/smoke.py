"""`tileway smoke`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict
from typing import Annotated

import typer

from tileway.cli.arguments import Json, Op, Timeout, operations
from tileway.cli.output import note, print_json, print_table, progress, status
from tileway.routing import active_overrides

_JOBS = "Checks to run at once. By default one for each core on a GPU, up to 16."


def smoke(
    op: Op = None,
    timeout: Timeout = 120,
    jobs: Annotated[int | None, typer.Option(min=1, max=256, help=_JOBS, show_default=False)] = None,
    as_json: Json = False,
) -> None:
    """Check every usable route against float64, forward and backward."""
    named = operations(op)
    active_overrides()  # An invalid override would make every route refuse.

    from tileway.measure.site import default_device, device_name, sort_routes
    from tileway.measure.smoke import default_workers, run, trials_of, verdicts

    device = default_device()
    trials, skipped = [], defaultdict(list)
    for operation in named:
        routes, unusable = sort_routes(operation, device)
        trials += trials_of(operation, routes)
        for route_and_reason in unusable.items():
            skipped[route_and_reason].append(operation.name)

    results = {}
    with progress(len(trials), logged=False) as advance:
        for trial, result in run(trials, timeout, jobs or default_workers(device)):
            results[trial] = result
            advance(f"{trial.op}, {trial.route}")
    found = verdicts(trials, results)

    if as_json:
        print_json([asdict(verdict) for verdict in found])
    else:
        rows = [(v.op, v.route, status(v.ok), "" if v.error is None else f"{v.error:.1e}", v.message) for v in found]
        print_table(("operation", "route", "result", "error", "message"), rows, title=device_name(device))
    for (route, reason), names in skipped.items():
        note(f"skipped {route} for {', '.join(names)}: {reason}")
    raise typer.Exit(0 if all(verdict.ok for verdict in found) else 1)
