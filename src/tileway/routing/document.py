"""The format of routes.toml: what counts as one, and what is wrong with one that does not."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, MutableMapping
from pathlib import Path
from typing import Any

from tileway.routing import registry
from tileway.routing.decision import RouteError

VERSION = 1

_FORM = 'Its form is [routes], then lines of operation = "route"'


def read_text(file: Path) -> str:
    """The file's text, which is empty if there is no file."""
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


def parse(file: Path, text: str) -> MutableMapping[str, Any]:
    """The document with its comments, once it is known to be a routes file that this version understands."""
    import tomlkit
    from tomlkit.exceptions import TOMLKitError

    text = text.replace("\r\n", "\n").replace("\r", "\n")
    if text and not text.endswith("\n"):
        text += "\n"  # An older tomlkit would join what an edit adds to the last line.
    try:
        document = tomlkit.parse(text)
        content = document.unwrap()
        version = content.get(spelling(content, "version"), VERSION)
        is_newer = type(version) is int and version > VERSION
        problems = f"has version {version}" if is_newer else "; ".join(_problems(version, content))
    except (TOMLKitError, ValueError, RecursionError) as error:  # The last two are Python's limits on digits and depth.
        problems = f"{error}{_quoted_line(text, getattr(error, 'line', 0))}"
        raise RouteError(f"{file} is damaged: {problems}. {_FORM}. Correct or delete the file") from error
    if is_newer:
        raise RouteError(f"{file} {problems}, and this tileway reads version {VERSION}. Upgrade tileway")
    if problems:
        raise RouteError(f"{file} is damaged: {problems}. Correct or delete the file")
    return document


def spelling(table: Mapping[str, object], name: str) -> str:
    """The user's spelling of a key, or `name` itself if the table lacks it."""
    return next((key for key in table if key.strip().lower() == name), name)


def _quoted_line(text: str, number: int) -> str:
    lines = text.splitlines()
    return f", in {lines[number - 1][:80]!r}" if 0 < number <= len(lines) else ""


def _problems(version: object, content: dict[str, Any]) -> Iterator[str]:
    if type(version) is not int or version != VERSION:
        yield f"version is {version!r}, expected the number {VERSION}"
    routes = content.get(spelling(content, "routes"), {})
    if not isinstance(routes, dict):
        yield f"routes must be a table. {_FORM}"
        return
    for table in (content, routes):
        yield from (f"{key} is given twice" for key in table if spelling(table, key.strip().lower()) != key)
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
