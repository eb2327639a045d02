"""The tables of `tileway bench`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from tileway.cli.output import Cell, print_table, status

if TYPE_CHECKING:
    from tileway.measure.rows import Outcome, Row


def print_rows(rows: Sequence[Row]) -> None:
    """One table for each operation, shape and kind of input; then the targets and the failures."""
    for row in rows:
        if not row.mode:
            print(f"{row.op} was not timed: {row.message}")
    rows = [row for row in rows if row.mode]
    for (op, shape, values), group in groupby(rows, lambda row: (row.op, row.shape, row.values)):
        _print_times(list(group), f"{op}, {shape}, {values}, on {rows[0].device}")
    if targets := [_target_cells(row, outcome) for row in rows for outcome in row.targets]:
        columns = ("case", "route", "what", "target", "measured", "result")
        print_table(columns, targets, title="Targets", numbers=("target", "measured"))
    _print_failures(rows)


def print_errors(rows: Sequence[Row]) -> None:
    """One table for each file of `--inputs`, with the errors against exact attention beside the times."""
    for (op, shape), group in groupby(rows, lambda row: (row.op, row.shape)):
        # A peer has one measurement for both of our modes, and dense attention has one for all sparsities.
        distinct: dict[object, Row] = {}
        for row in group:
            distinct.setdefault((row.contender, row.ms, row.message, row.route and (row.mode, row.x)), row)
        shown = sorted(distinct.values(), key=lambda row: (row.x, not row.route))
        peers = list(dict.fromkeys(peer for row in shown for peer in row.speedup))
        numbers = ["exact pairs", "mean error", "worst head", "ms", *(f"vs {peer}" for peer in peers)]
        lines = [_error_cells(row, peers) for row in shown]
        columns = shown[0].axis or "", "contender", "mode", *numbers
        print_table(columns, lines, title=f"{op}, {shape}, on {rows[0].device}", numbers=numbers)
    _print_failures(rows)


def _error_cells(row: Row, peers: Sequence[str]) -> list[Cell]:
    return [
        _number(row.x, "g"),
        row.contender,
        row.mode if row.route else "",
        _number(row.exact_share, ".1%"),
        _number(row.mean_error, ".2%"),
        _number(row.worst_error, ".2%"),
        status(False) if row.ms is None else f"{row.ms:.3f}",
        *(_speedup(row.speedup.get(peer)) for peer in peers),
    ]


def _print_failures(rows: Sequence[Row]) -> None:
    for row in rows:
        if not row.ok:
            print(f"{row.contender} failed on {row.op}, {row.shape}, {row.values}, {row.mode}: {row.message}")


def _print_times(rows: Sequence[Row], title: str) -> None:
    peers = list(dict.fromkeys(peer for row in rows for peer in row.speedup))
    is_short = all(row.mode in ("graph", "host", "host+backward") for row in rows)
    unit, factor = ("us", 1e3) if is_short else ("ms", 1)
    figures = [_figures(row, peers) for row in rows]
    numbers = [column for column in figures[0] if any(each[column] for each in figures)]
    lines, last_mode = [], None
    for row, own in zip(rows, figures, strict=True):
        time = status(False) if row.ms is None else f"{row.ms * factor:.3f}"
        lines.append(["" if row.mode == last_mode else row.mode, row.contender, time, *(own[name] for name in numbers)])
        last_mode = row.mode
    print_table(("mode", "contender", unit, *numbers), lines, title=title, numbers=(unit, *numbers))
    for contender, caveat in dict.fromkeys((row.contender, row.caveat) for row in rows if row.caveat):
        print(f"{contender} {caveat}.\n")


def _figures(row: Row, peers: Sequence[str]) -> dict[str, str]:
    """The cells after the time, by column. A column that no row fills is left out."""
    return {
        "TFLOP/s": _number(row.tflops, ".4g"),
        "GB/s": _number(row.gbps, ".4g"),
        "error": _number(row.error, ".2%"),
        "exact pairs": _number(row.exact_share, ".1%"),
        **{f"vs {peer}": _speedup(row.speedup.get(peer)) for peer in peers},
        "peak MiB": "" if row.peak_bytes is None else f"{row.peak_bytes / 2**20:.0f}",
        "x output": _ratio(row.peak_per_output),
    }


def _target_cells(row: Row, outcome: Outcome) -> tuple[Cell, ...]:
    result = "peer not timed" if outcome.met is None else status(outcome.met, "met", "not met")
    target, measured = f"{outcome.kind} {_ratio(outcome.target, outcome.unit)}", _ratio(outcome.measured, outcome.unit)
    return f"{row.op}, {row.shape}, {row.values}, {row.mode}", row.route or "", outcome.of, target, measured, result


def _speedup(value: float | None) -> str:
    from tileway.measure.timing import NOISE

    is_level = value is not None and max(value, 1 / value) < 1 + NOISE
    return f"level, {_ratio(value)}" if is_level else _ratio(value)


def _ratio(value: float | None, unit: str = "x") -> str:
    return "" if value is None else f"{value:.2f}{unit}"


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)
