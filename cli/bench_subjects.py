"""What `tileway bench` is asked to time: operations, the suites of integrations, and the filters on their rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tileway.cli.arguments import UsageError, operations
from tileway.routing import Operation

if TYPE_CHECKING:
    import torch

    from tileway.measure.cases import Sweep
    from tileway.measure.suites import Suite


def subjects(text: str | None) -> tuple[list[Operation[Any]], dict[str, Suite]]:
    """The operations and suites that `text` names. None means every operation, and on a GPU every suite too."""
    from tileway.measure.site import default_device
    from tileway.measure.suites import suite_names, suite_of

    offered = suite_names()
    if text is None:
        named, wanted = operations(), offered if default_device().type == "cuda" else []
    else:
        names = dict.fromkeys(each.strip().lower() for each in text.split(","))
        wanted, rest = [name for name in names if name in offered], [name for name in names if name not in offered]
        try:
            named = operations(",".join(rest)) if rest else []
        except UsageError as error:
            if not offered:
                raise
            raise UsageError(f"{error}. The integrations are {', '.join(offered)}") from error
    return named, {name: suite_of(name) for name in wanted}


def captured_sweeps(text: str | None, path: Path, device: torch.device) -> dict[Operation[Any], Sweep]:
    """The sweep over a user's file for each operation that `text` names. None means every one that takes a file."""
    from tileway.measure.cases import InputsError, cases_of

    able = {each: captured for each in operations() if (captured := cases_of(each).captured)}
    named, suites = (list(able), {}) if text is None else subjects(text)
    if suites or any(each not in able for each in named):
        raise UsageError(f"--inputs is for {', '.join(each.name for each in able)} alone, and OP is {text!r}")
    try:
        return {each: able[each](path, device) for each in named}
    except InputsError as error:
        raise UsageError(f"--inputs: {error}") from error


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
