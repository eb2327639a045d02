"""The picture of `tileway bench --plot`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tileway.cli.arguments import UsageError, check_writable

if TYPE_CHECKING:
    from tileway.measure.cases import Sweep
    from tileway.measure.rows import Row

FORMATS = (".png", ".svg", ".pdf")


def check(path: Path) -> None:
    """Raises `UsageError` now if `draw` could only fail after all the timing."""
    if path.suffix.lower() not in FORMATS:
        raise UsageError(f"--plot is {str(path)!r}, expected a name that ends in {', '.join(FORMATS)}")
    check_writable("--plot", path)
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise UsageError(f"--plot needs matplotlib ({error}). Run: pip install matplotlib") from error


def draw(path: Path, sweeps: Mapping[str, Sweep], rows: Sequence[Row]) -> None:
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
