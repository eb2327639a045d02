"""How commands print: results on stdout, as tables or JSON, and everything else on stderr."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

Cell = str | Text

_PIPE_WIDTH = 200  # A log or a bug report reads better unwrapped.


def to_json(value: object) -> str:
    return json.dumps(value, indent=2, allow_nan=False)


def print_json(value: object) -> None:
    print(to_json(value))


def print_table(
    columns: Sequence[str], rows: Iterable[Sequence[Cell]], *, title: str = "", numbers: Sequence[str] = ()
) -> None:
    """Prints a table, with the columns named in `numbers` aligned right. Brackets in a cell are not markup."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns:
        table.add_column(column, justify="right" if column in numbers else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    if title:
        console.print(title, style="bold")
    console.print(table)
    console.print()


def status(ok: bool, good: str = "ok", bad: str = "FAILED") -> Text:
    return Text(good, "green") if ok else Text(bad, "bold red")


def note(message: str) -> None:
    print(message, file=sys.stderr)


@contextmanager
def progress(total: int, *, logged: bool = True) -> Iterator[Callable[[str], None]]:
    """Gives a function that reports a finished step: on a bar in a terminal, elsewhere on a line if `logged`."""
    console = Console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    bar.add_task("", total=total)
    (task,) = bar.tasks

    def advance(step: str) -> None:
        bar.update(task.id, advance=1, description=step.partition("\n")[0])
        if logged and not console.is_terminal:
            note(f"[{task.completed:.0f}/{total}, {task.elapsed:.0f} s] {step}")

    with bar:
        yield advance
