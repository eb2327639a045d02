"""What routes.toml and tuned.toml share: their folder, how they are read, and how they are edited."""

from __future__ import annotations

import errno
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tileway.routing import variables
from tileway.routing.decision import RouteError

VERSION = 1

Document = MutableMapping[str, Any]


class DamagedError(RouteError):
    """A file could be read, but is not what it should be."""


def folder() -> Path:
    """Where the files are, whether or not it exists."""
    base = variables.get("XDG_CONFIG_HOME") or "~/.config"
    # Path.expanduser raises for a user with no home, as in some containers, where there is simply no file.
    return Path(os.path.expanduser(base), "tileway")  # noqa: PTH111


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
        raise DamagedError(f"{file} is neither UTF-8 nor UTF-16 (byte {error.start}). Save it as UTF-8") from error


def parse(file: Path, text: str, problems_of: Callable[[dict[str, Any]], Iterable[str]], form: str) -> Document:
    """The document with its comments, once this version understands it and `problems_of` its content are none.

    `form` is a sentence that shows what the file should look like.
    """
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
        problems = [f"has version {version}"] if is_newer else [*_version_problems(version), *problems_of(content)]
    except (TOMLKitError, ValueError, RecursionError) as error:  # The last two are Python's limits on digits and depth.
        problem = f"{error}{_quoted_line(text, getattr(error, 'line', 0))}"
        raise DamagedError(f"{file} is damaged: {problem}. {form}. Correct or delete the file") from error
    if is_newer:
        raise RouteError(f"{file} {problems[0]}, and this tileway reads version {VERSION}. Upgrade tileway")
    if problems:
        raise DamagedError(f"{file} is damaged: {'; '.join(dict.fromkeys(problems))}. Correct or delete the file")
    return document


def folded(name: str) -> str:
    """A key or a value without what does not count in it: letter case and surrounding spaces."""
    return name.strip().lower()


def spelling(table: Mapping[str, object], name: str) -> str:
    """The user's spelling of a key, or `name` itself if the table lacks it."""
    return next((key for key in table if folded(key) == folded(name)), name)


def repeated_keys(table: Mapping[str, object]) -> Iterator[str]:
    """A problem for each key that is only another spelling of an earlier one."""
    return (f"{key} is given twice" for key in table if spelling(table, key) != key)


@contextmanager
def editing(file: Path, parse: Callable[[Path, str], Document]) -> Iterator[Document]:
    """Yields the document and saves its changes. Readers see the old file or the new one."""
    import tomlkit

    with writing(file) as target:
        text = read_text(file)
        document = parse(file, text)
        before = tomlkit.dumps(document)
        yield document
        if (after := tomlkit.dumps(document)) != before:
            _replace(target, after.replace("\n", "\r\n") if "\r\n" in text else after)


@contextmanager
def writing(file: Path) -> Iterator[Path]:
    """Yields the file's real path, in a folder that can be written. Writers take turns."""
    import fcntl

    target = Path(os.path.realpath(file))  # A symlink into someone's dotfiles stays a symlink.
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(target.parent, os.W_OK):
            raise PermissionError(errno.EACCES, "its folder is read-only")
        # The lock is on the folder because the file is replaced, and a lock file would be left behind.
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield target
        finally:
            os.close(descriptor)
    except OSError as error:
        raise RouteError(f"{file} cannot be written: {error.strerror}") from error


def _version_problems(version: object) -> Iterator[str]:
    if type(version) is not int or version != VERSION:
        yield f"version is {version!r}, expected the number {VERSION}"


def _quoted_line(text: str, number: int) -> str:
    lines = text.splitlines()
    return f", in {lines[number - 1][:80]!r}" if 0 < number <= len(lines) else ""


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
