"""What `tileway bench` shows: its tables, and the picture of `--plot`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING

from tileway.cli.arguments import UsageError, check_writable
from tileway.cli.output import Cell, print_table, status

if TYPE_CHECKING:
    from tileway.measure.cases import Sweep
    from tileway.measure.rows import Outcome, Row

PLOT_FORMATS = (".png", ".svg", ".pdf")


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
    has_rate = any(row.tflops is not None for row in rows)
    numbers = [unit, *(["TFLOP/s", "error"] if has_rate else []), *(f"vs {peer}" for peer in peers)]
    numbers += ["peak MiB", "x output"] if has_memory else []
    lines = []
    for mode, group in groupby(rows, lambda row: row.mode):
        for index, row in enumerate(group):
            time = status(False) if row.ms is None else f"{row.ms * factor:.3f}"
            cells = ["" if index else mode, row.contender, time]
            if has_rate:
                cells += [_number(row.tflops, ".4g"), _number(row.error, ".2%")]
            cells += [_ratio(row.speedup.get(peer)) for peer in peers]
            if row.peak_bytes is not None:
                cells += [f"{row.peak_bytes / 2**20:.0f}", _ratio(row.peak_per_output)]
            lines.append(cells)
    print_table(("mode", "contender", *numbers), lines, title=title, numbers=numbers)


def _target_cells(row: Row, outcome: Outcome) -> tuple[Cell, ...]:
    result = "peer not timed" if outcome.met is None else status(outcome.met, "met", "not met")
    target, measured = f"{outcome.kind} {_ratio(outcome.target, outcome.unit)}", _ratio(outcome.measured, outcome.unit)
    return f"{row.op}, {row.shape}, {row.mode}", row.route or "", outcome.of, target, measured, result


def _ratio(value: float | None, unit: str = "x") -> str:
    return "" if value is None else f"{value:.2f}{unit}"


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def validate_plot(path: Path) -> None:
    """Raises `UsageError` now if `draw_plot` could only fail after all the timing."""
    if path.suffix.lower() not in PLOT_FORMATS:
        raise UsageError(f"--plot is {str(path)!r}, expected a name that ends in {', '.join(PLOT_FORMATS)}")
    check_writable("--plot", path)
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise UsageError(f"--plot needs matplotlib ({error}). Run: pip install matplotlib") from error


def draw_plot(path: Path, sweeps: Mapping[str, Sweep], rows: Sequence[Row]) -> None:
    """One panel for each operation and mode, with a line for each contender. Peers are dashed."""
    from matplotlib.figure import Figure

    panels: dict[tuple[str, str, str], dict[str, list[tuple[float, Row]]]] = defaultdict(lambda: defaultdict(list))
    for op, sweep in sweeps.items():
        for x, point in sweep.points.items():
            for row in rows:
                if row.ok and (row.op, row.shape, row.values) == (op, point.shape, point.values):
                    panels[op, row.shape, row.mode][row.contender].append((x, row))

    figure = Figure(figsize=(5.5 * max(len(panels), 1), 4.2), layout="constrained")
    figure.suptitle(rows[0].device)
    for index, ((op, shape, mode), lines) in enumerate(panels.items(), start=1):
        axes = figure.add_subplot(1, len(panels), index)
        for contender, points in lines.items():
            xs, times = [x for x, _ in points], [row.ms or 0.0 for _, row in points]
            axes.plot(xs, times, "o-" if points[0][1].route else ".--", label=contender)
        axes.set(title=f"{op}, {shape}, {mode}", xlabel=sweeps[op].axis, ylabel="ms", ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=150)
