"""routes.toml: the overrides that outlast a process."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from tileway.routing import registry, variables
from tileway.routing.document import VERSION, Document, editing, folder, parse, read_text, repeated_keys, spelling

_FORM = 'Its form is [routes], then lines of operation = "route"'

# A file's times move in ticks of up to 10 ms, so a second write within one tick can leave its stat unchanged.
_SETTLE_NS = 20_000_000

RECENT_SECONDS = 0.1

Entries = tuple[tuple[str, str], ...]

_recent: tuple[float, variables.Snapshot | None, Entries] = (0, None, ())  # when it expires, under what, and itself


def path() -> Path:
    """Where the file is, whether or not it exists."""
    return folder() / "routes.toml"


def read() -> dict[str, str]:
    """The file's `{operation: route}`, in lower case and without "auto". The names are not checked.

    Raises `RouteError` if the file is damaged or from a newer tileway. A missing file is an empty one.
    """
    return dict(_entries(path()))


def set_route(op: str, route: str) -> None:
    """Saves an override, or removes it if the route is "auto". Raises `RouteError` for an unknown name."""
    op, route = op.strip().lower(), registry.normalize(route)
    registry.validate(op, route, "override")
    if not route:
        unset_route(op)
        return
    with _editing(path()) as document:
        document.setdefault(spelling(document, "version"), VERSION)
        document.setdefault(spelling(document, "routes"), {})
        routes = document[spelling(document, "routes")]
        routes[spelling(routes, op)] = route


def unset_route(op: str) -> bool:
    """Removes an override, and says whether there was one. Any name will do, so that a misspelt one can go."""
    if not os.access(path(), os.F_OK):
        return False
    with _editing(path()) as document:
        routes = document.get(spelling(document, "routes"), {})
        key = spelling(routes, op)
        found = key in routes
        if found:
            del routes[key]
    return found


def snapshot(environment: variables.Snapshot) -> Entries:
    """The entries of `read()`, cheap enough to take on every call: the file is parsed only when it has changed."""
    file = _location(environment)
    # Most users have no file, and access() says so without the cost of an exception.
    if not os.access(file, os.F_OK):
        return ()
    try:
        status = os.stat(file)  # noqa: PTH116 (a Path would be encoded again on every call)
    except OSError:
        return ()
    if abs(time.time_ns() - status.st_ctime_ns) < _SETTLE_NS:
        return _entries(Path(os.fsdecode(file)))
    return _settled_entries(file, status.st_ino, status.st_size, status.st_ctime_ns)


def recent(environment: variables.Snapshot) -> Entries:
    """A `snapshot` that may miss another process's latest write: a system call can cost as much as a launch."""
    global _recent  # noqa: PLW0603
    expiry, known, entries = _recent
    if (now := time.monotonic()) > expiry or known is not environment:
        entries = snapshot(environment)
        _recent = now + RECENT_SECONDS, environment, entries
    return entries


@lru_cache(maxsize=1)
def _location(environment: variables.Snapshot) -> bytes:
    return os.fsencode(path())


@lru_cache(maxsize=1)
def _settled_entries(file: bytes, *stamp: int) -> Entries:
    return _entries(Path(os.fsdecode(file)))


def _entries(file: Path) -> Entries:
    if not os.access(file, os.F_OK):
        return ()
    document = _parse(file, read_text(file))
    routes = document.get(spelling(document, "routes"), {})
    entries = ((op.strip().lower(), registry.normalize(route)) for op, route in routes.items())
    return tuple(entry for entry in entries if entry[1])


@contextmanager
def _editing(file: Path) -> Iterator[Document]:
    global _recent  # noqa: PLW0603
    with editing(file, _parse) as document:
        yield document
    _recent = 0, None, ()


def _parse(file: Path, text: str) -> Document:
    return parse(file, text, _problems, _FORM)


def _problems(content: dict[str, Any]) -> Iterator[str]:
    routes = content.get(spelling(content, "routes"), {})
    if not isinstance(routes, dict):
        yield f"routes must be a table. {_FORM}"
        return
    for table in (content, routes):
        yield from repeated_keys(table)
    for op, route in routes.items():
        if not isinstance(route, str):
            yield f"{op} is {route!r}, expected the name of a route in quotes"
    # Other keys are the user's own, but an override among them would be ignored in silence.
    for name in _keys({key: value for key, value in content.items() if value is not routes}):
        if name.strip().lower() in registry.OPERATIONS:
            yield f"{name} must be in the [routes] table"
    if (key := spelling(content, "route")) in content:
        yield f"{key} is not read. {_FORM}"


def _keys(value: object) -> Iterator[str]:
    """The keys of every table in a value, at any depth."""
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _keys(item)
