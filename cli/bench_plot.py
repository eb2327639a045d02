"""The picture of `tileway bench --plot`. It needs only the rows of the JSON, so a saved run can be drawn elsewhere."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tileway.cli.arguments import UsageError, check_writable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMATS = (".png", ".svg", ".pdf")
COLUMNS = 2
WIDEST_LINEAR = 30  # Times that differ by a larger factor get a logarithmic axis.
Rows = Sequence[Mapping[str, Any]]


def validate(path: Path) -> None:
    """Raises `UsageError` now if `draw` could only fail after all the timing."""
    if path.suffix.lower() not in FORMATS:
        raise UsageError(f"--plot is {str(path)!r}, expected a name that ends in {', '.join(FORMATS)}")
    check_writable("--plot", path)
    try:
        import matplotlib.figure  # noqa: F401
    except ImportError as error:
        raise UsageError(f"--plot needs matplotlib ({error}). Run: pip install matplotlib") from error


def draw(rows: Rows, path: Path | str) -> None:
    """Draws the rows that belong to a sweep, with a line for each contender. Peers are dashed.

    A file of `--inputs` gets a panel of errors and one of times. Any other sweep gets a panel for each mode.
    """
    from matplotlib.figure import Figure

    groups = defaultdict(list)
    for row in rows:
        if row["ok"] and row["axis"]:
            groups[row["op"], row["mode"] if row["mean_error"] is None else row["shape"]].append(row)
    panels = [(each, key) for each in groups.values() for key in ("mean_error", "ms") if each[0][key] is not None]

    columns, lines = min(len(panels), COLUMNS) or 1, -(-len(panels) // COLUMNS) or 1
    figure = Figure(figsize=(5.5 * columns, 4.2 * lines), layout="constrained")
    figure.suptitle(rows[0]["device"])
    for index, (group, key) in enumerate(panels, start=1):
        _draw_panel(figure.add_subplot(lines, columns, index), group, key)
    figure.savefig(path, dpi=150)


def _draw_panel(axes: Axes, rows: Rows, key: str) -> None:
    from matplotlib.ticker import PercentFormatter, StrMethodFormatter

    has_modes = len({row["mode"] for row in rows}) > 1
    lines: dict[str, dict[float, Mapping[str, Any]]] = defaultdict(dict)
    for row in rows:
        label = f"{row['contender']}, {row['mode']}" if has_modes and row["route"] else row["contender"]
        lines[label][row["x"]] = row
    for label, points in lines.items():
        style = "o-" if any(row["route"] for row in points.values()) else ".--"
        (line,) = axes.plot(list(points), [row[key] for row in points.values()], style, label=label)
        if key == "mean_error":
            axes.plot(list(points), [row["worst_error"] for row in points.values()], ":", color=line.get_color())

    shared = [rows[0][name] for name in ("op", "shape", "values", "mode") if len({row[name] for row in rows}) == 1]
    axes.set_title(", ".join(shared), parse_math=False, fontsize="medium")
    axes.set(xlabel=rows[0]["axis"], ylabel="ms" if key == "ms" else "error: mean of the heads (dotted: the worst)")
    if key == "mean_error":
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    if rows[0]["axis"] == "tokens":
        lengths = sorted({row["x"] for row in rows})
        axes.set(xscale="log", yscale="log")
        axes.set_xticks(lengths, [f"{x:,.0f}" for x in lengths])
        axes.set_xticks([], minor=True)
    elif key == "ms" and max(row[key] for row in rows) > WIDEST_LINEAR * min(row[key] for row in rows):
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    else:
        axes.set_ylim(0, None)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")
