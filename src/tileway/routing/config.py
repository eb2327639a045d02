"""routes.toml: the overrides that outlast a process."""

from __future__ import annotations

import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from tileway.routing import registry, variables
from tileway.routing.decision import RouteError

VERSION = 1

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
        document.setdefault(_key(document, "version"), VERSION)
        document.setdefault(_key(document, "routes"), {})
        routes = document[_key(document, "routes")]
        routes[_key(routes, op)] = route


def unset_route(op: str) -> bool:
    """Removes an override, and says whether there was one. Any name will do, so that a misspelt one can go."""
    if not os.access(path(), os.F_OK):
        return False
    with _editing(path()) as document:
        routes = document.get(_key(document, "routes"), {})
        key = _key(routes, op.strip().lower())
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
    document = _parse(file, _text(file))
    routes = document.get(_key(document, "routes"), {})
    entries = ((op.strip().lower(), registry.normalize(route)) for op, route in routes.items())
    return tuple(entry for entry in entries if entry[1])


def _text(file: Path) -> str:
    try:
        data = file.read_bytes()
        # TOML, like JSON, starts with ASCII, so the same test tells UTF-8 from UTF-16, with or without a BOM.
        return data.decode(json.detect_encoding(data))
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise RouteError(f"{file} cannot be read: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise RouteError(f"{file} is neither UTF-8 nor UTF-16 (byte {error.start}). Save it as UTF-8") from error


def _parse(file: Path, text: str) -> MutableMapping[str, Any]:
    """The document with its comments, once it is known to be a routes file that this version understands."""
    import tomlkit
    from tomlkit.exceptions import TOMLKitError

    try:
        document = tomlkit.parse(text.replace("\r\n", "\n").replace("\r", "\n"))
        content = document.unwrap()
    except TOMLKitError as error:
        raise RouteError(f"{file} is damaged: {error}. Correct or delete the file") from error
    version = content.get(_key(content, "version"), VERSION)
    if type(version) is int and version > VERSION:
        raise RouteError(f"{file} has version {version}, and this tileway reads version {VERSION}. Upgrade tileway")
    if problems := "; ".join(_problems(version, content)):
        raise RouteError(f"{file} is damaged: {problems}. Correct or delete the file")
    return document


def _problems(version: object, content: dict[str, Any]) -> Iterator[str]:
    if type(version) is not int or version != VERSION:
        yield f"version is {version!r}, expected the number {VERSION}"
    routes = content.get(_key(content, "routes"), {})
    if not isinstance(routes, dict):
        yield 'routes must be a table: [routes], then lines of operation = "route"'
        return
    for table in (content, routes):
        yield from (f"{key} is given twice" for key in table if _key(table, key.strip().lower()) != key)
    for op, route in routes.items():
        if not isinstance(route, str):
            yield f"{op} is {route!r}, expected the name of a route in quotes"
    # Other keys are the user's own, but an override among them would be ignored in silence.
    for key, value in content.items():
        for name in (key, *(value if isinstance(value, dict) and value is not routes else ())):
            if name.strip().lower() in registry.OPERATIONS:
                yield f"{name} must be in the [routes] table"


def _key(table: Mapping[str, object], name: str) -> str:
    """The user's spelling of a key, or `name` itself if the table lacks it."""
    return next((key for key in table if key.strip().lower() == name), name)


@contextmanager
def _editing(file: Path) -> Iterator[MutableMapping[str, Any]]:
    """Yields the document and saves its changes. Readers see the old file or the new one; writers take turns."""
    import tomlkit

    global _recent  # noqa: PLW0603
    target = Path(os.path.realpath(file))  # A symlink into someone's dotfiles stays a symlink.
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with _locked(target.parent):
            text = _text(file)
            document = _parse(file, text)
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
