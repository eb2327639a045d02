"""routes.toml: the overrides that outlast a process."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Iterator, MutableMapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from tileway.routing import registry, variables
from tileway.routing.decision import RouteError
from tileway.routing.document import VERSION, parse, read_text, spelling

# A file's times move in ticks of up to 10 ms, so a second write within one tick can leave its stat unchanged.
_SETTLE_NS = 20_000_000

RECENT_SECONDS = 0.1

Entries = tuple[tuple[str, str], ...]

_recent: tuple[float, variables.Snapshot | None, Entries] = (0, None, ())  # when it expires, under what, and itself


def path() -> Path:
    """Where the file is, whether or not it exists."""
    folder = variables.get("XDG_CONFIG_HOME") or "~/.config"
    # Path.expanduser raises for a user with no home, as in some containers, where there is simply no file.
    return Path(os.path.expanduser(folder), "tileway", "routes.toml")  # noqa: PTH111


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
        key = spelling(routes, op.strip().lower())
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
    document = parse(file, read_text(file))
    routes = document.get(spelling(document, "routes"), {})
    entries = ((op.strip().lower(), registry.normalize(route)) for op, route in routes.items())
    return tuple(entry for entry in entries if entry[1])


@contextmanager
def _editing(file: Path) -> Iterator[MutableMapping[str, Any]]:
    """Yields the document and saves its changes. Readers see the old file or the new one; writers take turns."""
    import tomlkit

    global _recent  # noqa: PLW0603
    target = Path(os.path.realpath(file))  # A symlink into someone's dotfiles stays a symlink.
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(target.parent):
            text = read_text(file)
            document = parse(file, text)
            before = tomlkit.dumps(document)
            yield document
            if (after := tomlkit.dumps(document)) != before:
                _replace(target, after.replace("\n", "\r\n") if "\r\n" in text else after)
                _recent = 0, None, ()
    except OSError as error:
        raise RouteError(f"{file} cannot be written: {error.strerror}") from error


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    # The lock is on the folder because the file is replaced, and a lock file would be left behind.
    import fcntl

    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _replace(target: Path, text: str) -> None:
    draft = target.with_name(f".{target.name}.{os.urandom(4).hex()}")
    try:
        with draft.open("xb") as stream:
            if target.exists():
                shutil.copymode(target, draft)
            stream.write(text.encode())
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
