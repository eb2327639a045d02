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
    for row in rows:
        if not row.ok:
            print(f"{row.contender} failed on {row.op}, {row.shape}, {row.values}, {row.mode}: {row.message}")


def _print_times(rows: Sequence[Row], title: str) -> None:
    peers = list(dict.fromkeys(peer for row in rows for peer in row.speedup))
    has_memory = any(row.peak_bytes is not None for row in rows)
    is_short = all(row.mode in ("graph", "host", "host+backward") for row in rows)
    unit, factor = ("us", 1e3) if is_short else ("ms", 1)
    numbers = [unit, *(f"vs {peer}" for peer in peers), *(["peak MiB", "x output"] if has_memory else [])]
    lines = []
    for mode, group in groupby(rows, lambda row: row.mode):
        for index, row in enumerate(group):
            time = status(False) if row.ms is None else f"{row.ms * factor:.3f}"
            cells = ["" if index else mode, row.contender, time, *(_ratio(row.speedup.get(peer)) for peer in peers)]
            if row.peak_bytes is not None:
                cells += [f"{row.peak_bytes / 2**20:.0f}", _ratio(row.peak_per_output)]
            lines.append(cells)
    print_table(("mode", "contender", *numbers), lines, title=title, numbers=numbers)


def _target_cells(row: Row, outcome: Outcome) -> tuple[Cell, ...]:
    result = "peer not timed" if outcome.met is None else status(outcome.met, "met", "not met")
    target, measured = f"{outcome.kind} {_ratio(outcome.target, outcome.unit)}", _ratio(outcome.measured, outcome.unit)
    return f"{row.shape}, {row.mode}", row.route or "", outcome.of, target, measured, result


def _ratio(value: float | None, unit: str = "x") -> str:
    return "" if value is None else f"{value:.2f}{unit}"
