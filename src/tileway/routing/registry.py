"""The operations that exist, and so the names that an override may use."""

from __future__ import annotations

from typing import Any

from tileway.routing.decision import RouteError
from tileway.routing.operation import Call, Operation

OPERATIONS: dict[str, Operation[Any]] = {}


def register(operation: Operation[Call]) -> Operation[Call]:
    """Makes an operation known to `explain`, the overrides and the CLI, and returns it.

    Its own module may register it anew, as it does when it runs again after an interrupted import.
    """
    known = OPERATIONS.get(operation.name)
    if known and (known.describe is operation.describe or known.describe.__module__ != operation.describe.__module__):
        raise ValueError(f"an operation named {operation.name!r} is already registered")
    OPERATIONS[operation.name] = operation
    return operation


def operations() -> dict[str, Operation[Any]]:
    """The registered operations by name, in the order of registration."""
    return dict(OPERATIONS)


def parents(name: str) -> list[str]:
    """The operations that have this one among their stages, at any depth, nearest first."""
    family = [name]
    for member in family:
        family += [
            parent.name
            for parent in OPERATIONS.values()
            if parent.name not in family and any(stage.operation.name == member for stage in parent.stages)
        ]
    return family[1:]


def normalize(value: str) -> str:
    """A route as typed, without case and surrounding spaces. It is "" when it passes on to the next override."""
    route = value.strip().lower()
    return "" if route == "auto" else route


def validate(op: str | None, route: str, source: str) -> None:
    """Raises `RouteError` unless `op` exists and has the route. With None for `op`, any operation may have it."""
    if op is not None and op not in OPERATIONS:
        raise RouteError(f"{source}: unknown operation {op!r}. The operations are {', '.join(sorted(OPERATIONS))}")
    owners = list(OPERATIONS.values()) if op is None else [OPERATIONS[op]]
    valid = dict.fromkeys(known.name for owner in owners for known in owner.routes)
    if route and route not in valid:
        scope = f" for {op}" if op else ""
        raise RouteError(f"{source}: unknown route {route!r}{scope}. The routes are {', '.join([*valid, 'auto'])}")
