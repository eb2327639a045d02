"""Forcing a route: `use_route`, the variables and the file, and which of them wins."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from tileway.routing import config, registry, variables
from tileway.routing.operation import Operation
from tileway.runtime.locks import Lock


class Override(NamedTuple):
    """One forced route. `op` is None when it is for every operation that has the route."""

    op: str | None
    route: str
    source: str


Level = dict[str | None, Override]
"""Overrides of equal strength, by the operation that they name."""

AVOID = "!"  # A frame that starts with it forces nothing, and names a route that the call takes only if it is forced.

_lock = Lock()
_frames: dict[object, str] = {}
# The frames again, innermost first: "vsa=triton,=reference;=cubin". A plain global string is what torch.compile
# can read and guard on.
_forced = ""


@contextmanager
def use_route(route: str | None = None, /, **routes: str | None) -> Iterator[None]:
    """Forces routes inside a `with` block, for the whole process. Blocks nest, and the innermost wins.

    Args:
        route: The route for every operation that has it.
        **routes: The route for one operation and its stages, as in `vsa="triton"`.

    Raises:
        RouteError: On entry, if an operation or a route is unknown.
    """
    entries = []
    for op, value in [*routes.items(), (None, route)]:
        if value is not None and not isinstance(value, str):
            raise TypeError(f"use_route: {op or 'route'} is {value!r}, expected the name of a route")
        name, chosen = op and op.lower(), registry.normalize(value or "")
        registry.validate(name, chosen, "use_route")
        if chosen:
            entries.append(f"{name or ''}={chosen}")
    # Each block removes its own frame, since the blocks of two threads need not end in the order that they began.
    token = object()
    _set_frame(token, ",".join(entries))
    try:
        yield
    finally:
        _set_frame(token, "")


def _set_frame(token: object, frame: str) -> None:
    global _forced  # noqa: PLW0603
    with _lock:
        if frame:
            _frames[token] = frame
        else:
            _frames.pop(token, None)
        _forced = ";".join(reversed(_frames.values()))


def forced() -> str:
    """The open `use_route` blocks as one string, "" if there are none. A wrapper passes it into its torch op."""
    return _forced


def active_overrides() -> list[Override]:
    """Every override in force, strongest first. Raises `RouteError` if one is invalid or the file is damaged."""
    environment = variables.snapshot()
    return [entry for level in levels(forced(), environment, config.snapshot(environment)) for entry in level.values()]


def levels(frames: str, environment: variables.Snapshot, saved: config.Entries) -> list[Level]:
    """All overrides, validated, strongest level first. `frames` is a value of `forced()`."""
    groups = [
        [Override(op or None, route, "use_route") for op, _, route in (e.partition("=") for e in frame.split(","))]
        for frame in frames.split(";")
    ]
    values = {name: registry.normalize(value) for name, value in sorted(environment)}
    groups.append(
        [
            Override(name.removeprefix(variables.ROUTE_PREFIX).lower(), route, name)
            for name, route in values.items()
            if name.startswith(variables.ROUTE_PREFIX)
        ]
    )
    groups.append([Override(None, values.get(variables.ROUTE, ""), variables.ROUTE)])
    groups.append([Override(op, route, str(config.path())) for op, route in saved])
    found = [{entry.op: entry for entry in group if entry.route} for group in groups]
    for level in found:
        for entry in level.values():
            registry.validate(*entry)
    return found


def avoided(frames: str) -> frozenset[str]:
    """The routes that a value of `forced()` passes over."""
    return frozenset(frame.removeprefix(AVOID) for frame in frames.split(";") if frame.startswith(AVOID))


def strongest(operation: Operation[Any], parents: Sequence[str], among: Sequence[Level]) -> Override | None:
    """The override that decides an operation. One whose route the operation does not have passes on."""
    routes = {route.name for route in operation.routes}
    for level in among:
        for name in (operation.name, *parents, None):
            if name in level and level[name].route in routes:
                return level[name]
    return None
