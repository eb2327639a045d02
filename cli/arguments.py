"""Arguments that several commands take."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer

from tileway.routing import Operation, RouteError, registry

Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")]
Op = Annotated[
    str | None, typer.Argument(metavar="OP", help="Operations, as in a,b; by default all.", show_default=False)
]
Timeout = Annotated[
    int, typer.Option(min=1, max=86400, help="Seconds allowed for one check or row, compiling included.")
]


class UsageError(Exception):
    """The command line is wrong."""


@contextmanager
def from_the_command_line() -> Iterator[None]:
    """Makes a name that routing rejects an error of usage."""
    try:
        yield
    except RouteError as error:
        raise UsageError(str(error)) from error


def operations(name: str | None = None) -> list[Operation[Any]]:
    """The operations of these names, separated by commas, or all of them. This imports torch."""
    import_module("tileway.ops")
    if name is None:
        return list(registry.operations().values())
    names = dict.fromkeys(each.strip().lower() for each in name.split(","))
    with from_the_command_line():
        for each in names:
            registry.validate(each, "", "OP")
    return [registry.operations()[each] for each in names]


def check_writable(option: str, path: Path) -> None:
    """Raises `UsageError` now for a file that could not be written after a long run."""
    if not path.parent.is_dir():
        raise UsageError(f"{option}: the folder {path.parent} does not exist")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"{option}: {path} cannot be written")


def checked_override(op: str, route: str) -> tuple[str, str]:
    """An operation and one of its routes, or "auto", as routing spells them."""
    (operation,) = operations(op)
    route = registry.normalize(route)
    with from_the_command_line():
        registry.validate(operation.name, route, "ROUTE")
    return operation.name, route or "auto"
