"""The options that narrow `tileway bench`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tileway.cli.arguments import UsageError


def chosen(option: str, filters: Sequence[str] | None, names: Iterable[str]) -> set[str]:
    """The names that have all the words of some filter, or all with no filter. A comma separates two filters.

    A filter that matches nothing is an error even beside one that matches: a typo must not cost a long run its rows.
    """
    known = list(dict.fromkeys(names))
    found = set()
    for text in (part for given in filters or () for part in given.split(",")):
        matches = {name for name in known if text.split() and _words(text) <= _words(name)}
        if not matches:
            raise UsageError(f"{option} is {text.strip()!r}, expected words from one of: {', '.join(known)}")
        found |= matches
    return found or set(known)


def _words(text: str) -> set[str]:
    return set(text.lower().split())
