"""`tileway smoke`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict
from typing import Annotated

import typer

from tileway.cli.arguments import Json, Op, operations
from tileway.cli.output import note, print_json, print_table, progress_bar, status
from tileway.routing import active_overrides


def smoke(
    op: Op = None,
    timeout: Annotated[
        int, typer.Option(min=1, max=86400, help="Seconds allowed for one operation on one route, compiling included.")
    ] = 300,
    as_json: Json = False,
) -> None:
    """Check every usable route against float64, forward and backward."""
    chosen = operations(op)
    active_overrides()  # An invalid override would make every route refuse.

    from tileway.measure.isolation import Failure, run_isolated
    from tileway.measure.site import default_device, device_name, sort_routes
    from tileway.measure.smoke import Trial, Verdict, run_trial

    device = default_device()
    trials, skipped = [], defaultdict(list)
    for operation in chosen:
        routes, unusable = sort_routes(operation, device)
        trials += [Trial(operation.name, route.name, operation.cases) for route in routes]
        for route_and_reason in unusable.items():
            skipped[route_and_reason].append(operation.name)

    lanes = [[trial for trial in trials if trial.route == route] for route in dict.fromkeys(t.route for t in trials)]
    with progress_bar() as progress:
        results = dict(progress.track(run_isolated(run_trial, lanes, timeout), len(trials), description="checking"))
    verdicts = [
        Verdict(trial.op, trial.route, False, None, result.message) if isinstance(result, Failure) else result
        for trial, result in ((trial, results[trial]) for trial in trials)
    ]

    if as_json:
        print_json([asdict(verdict) for verdict in verdicts])
    else:
        rows = [(v.op, v.route, status(v.ok), "" if v.error is None else f"{v.error:.1e}", v.message) for v in verdicts]
        print_table(("operation", "route", "result", "error", "message"), rows, title=device_name(device))
    for (route, reason), names in skipped.items():
        note(f"skipped {route} for {', '.join(names)}: {reason}")
    raise typer.Exit(0 if all(verdict.ok for verdict in verdicts) else 1)
