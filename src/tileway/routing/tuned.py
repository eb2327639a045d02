"""tuned.toml: the order of each operation's fast routes, as `tileway tune` measured it on a model of GPU."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from tileway.routing import document, registry
from tileway.routing.decision import RouteError
from tileway.routing.document import VERSION, DamagedError, folded, spelling

Orders = Mapping[str, tuple[str, ...]]
"""The routes that each operation prefers, best first."""

_FORM = 'Its form is ["GPU model, tileway version"], then lines of operation = ["route", ...]'
_HEADING = re.compile(r"(?P<gpu>.*\S), tileway (?P<version>\S+)", re.IGNORECASE)


class Entry(NamedTuple):
    """One operation's order on one model of GPU, under one version of tileway."""

    gpu: str
    version: str
    op: str
    order: tuple[str, ...]

    def is_for(self, gpu: str) -> bool:
        """Whether this tileway follows the entry on that model."""
        return (folded(self.gpu), self.version) == (folded(gpu), _version())


class Contents(NamedTuple):
    """The file's entries, or none and the `problem` for which the file is ignored."""

    entries: tuple[Entry, ...] = ()
    problem: str = ""

    def orders(self, gpu: str) -> Orders:
        return {entry.op: entry.order for entry in self.entries if entry.is_for(gpu)}


def path() -> Path:
    """Where the file is, whether or not it exists."""
    return document.folder() / "tuned.toml"


def read() -> Contents:
    """What the file holds now. It never raises, and a missing file is an empty one."""
    file = path()
    if not os.access(file, os.F_OK):
        return Contents()
    try:
        return _contents(file, document.read_text(file), _version(), len(registry.OPERATIONS))
    except RouteError as error:
        return Contents(problem=str(error))


def make_writable() -> Path | None:
    """Readies the file for `save` and `remove`. A damaged one is renamed, and its new path is returned.

    Raises `RouteError` if the file is from a newer tileway, or cannot be read or written.
    """
    file = path()
    with document.writing(file) as target:
        try:
            _parse(file, document.read_text(file))
        except DamagedError:
            names = (target.with_name(f"{target.name}.damaged{f'.{number}' if number else ''}") for number in count())
            return target.rename(next(name for name in names if not os.path.lexists(name)))
    return None


def save(gpu: str, orders: Mapping[str, Sequence[str]]) -> None:
    """Stores these operations' orders for a model of GPU, and keeps every other entry."""
    with document.editing(path(), _parse) as content:
        content.setdefault(spelling(content, "version"), VERSION)
        heading = _heading(content, gpu)
        content.setdefault(heading, {})
        for op, order in orders.items():
            content[heading][spelling(content[heading], op)] = list(order)


def remove(gpu: str, ops: Collection[str]) -> list[str]:
    """Removes these operations' orders for a model of GPU, and gives the operations that had one."""
    with document.editing(path(), _parse) as content:
        heading = _heading(content, gpu)
        present = set(map(folded, content.get(heading, {})))
        found = [op for op in ops if op in present]
        for op in found:
            # Dotted keys give a view that a deletion outdates, so the table is looked up each time.
            del content[heading][spelling(content[heading], op)]
    return found


def _heading(content: Mapping[str, object], gpu: str) -> str:
    return spelling(content, f"{gpu}, tileway {_version()}")


def _version() -> str:
    # The package imports routing, and not the other way round, so it is always loaded by now.
    return folded(sys.modules["tileway"].__version__)


# `judged_by` is only part of the key: it is what the judgement of an entry depends on.
@lru_cache(maxsize=1)
def _contents(file: Path, text: str, *judged_by: object) -> Contents:
    entries = (
        Entry(heading["gpu"], folded(heading["version"]), folded(op), tuple(map(folded, order)))
        for key, table in _parse(file, text).unwrap().items()
        if (heading := _HEADING.fullmatch(key.strip()))
        for op, order in table.items()
    )
    return Contents(tuple(entries))


def _parse(file: Path, text: str) -> Any:
    return document.parse(file, text, _problems, _FORM)


def _problems(content: dict[str, Any]) -> Iterator[str]:
    yield from document.repeated_keys(content)
    for key, table in content.items():
        if folded(key) == "version":
            continue
        heading = _HEADING.fullmatch(key.strip())
        if not heading or not isinstance(table, dict):
            yield f"{key} is not read. {_FORM}"
            continue
        yield from document.repeated_keys(table)
        for op, order in table.items():
            if not isinstance(order, list) or not all(isinstance(route, str) for route in order):
                yield f"{op} is {order!r}, expected a list of routes in quotes"
            elif folded(heading["version"]) == _version():  # Another version may have other operations and routes.
                yield from _name_problems(folded(op), order)


def _name_problems(op: str, order: list[str]) -> Iterator[str]:
    if op not in registry.OPERATIONS:
        yield f"{op!r} is not an operation"
        return
    fast = [route.name for route in registry.OPERATIONS[op].routes if route.is_fast]
    if unknown := [route for route in order if folded(route) not in fast]:
        yield f"{op} lists {unknown[0]!r}, and its fast routes are {', '.join(fast)}"
