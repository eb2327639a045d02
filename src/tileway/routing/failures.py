"""Triton kernels that fail to compile or load after their route was chosen, and the routes that they rule out."""

from __future__ import annotations

import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from tileway.routing import tuned
from tileway.routing.decision import DEFAULT, Decision, RouteError
from tileway.routing.devices import Chip, chip_of
from tileway.routing.operation import Operation

if TYPE_CHECKING:
    import torch


class TritonUse(NamedTuple):
    """A decision for a Triton route, and the name of the module that launches its kernels."""

    decision: Decision
    module: object


_reasons: dict[tuple[str, str, str], str] = {}  # by operation, route and arch
_uses: ContextVar[list[TritonUse] | None] = ContextVar("uses", default=None)


@contextmanager
def watching() -> Iterator[list[TritonUse]]:
    """Yields a list, which gets every Triton route that this thread selects meanwhile."""
    uses: list[TritonUse] = []
    token = _uses.set(uses)
    try:
        yield uses
    finally:
        _uses.reset(token)


def selected(operation: Operation[Any], decision: Decision, device: torch.device) -> None:
    """Tells whoever is `watching` of a decision, and of the stages that run kernels of their own."""
    if (uses := _uses.get()) is None:
        return
    implementation = operation.route(decision.route).on(chip_of(device))
    if implementation.triton:
        uses.append(TritonUse(decision, implementation.module))
    separate = {stage.operation.name: stage.operation for stage in operation.stages if not stage.fused}
    for stage in decision.stages:
        if stage.op in separate:
            selected(separate[stage.op], stage, device)


def record(uses: Sequence[TritonUse], error: Exception) -> None:
    """Rules out the route that launched the failed kernel, which is among `uses`. A forced one raises `RouteError`."""
    callers = {frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__)}
    # A route may borrow a kernel through another module, and then any of them may have launched it.
    suspects = [use.decision for use in uses if use.module in callers] or [use.decision for use in uses]
    unforced = [decision for decision in suspects if decision.source in (DEFAULT, str(tuned.path()))]
    if not unforced:
        forced = suspects[0]
        where = f"{forced.op} on {forced.arch}"
        raise RouteError(f"{forced.source} forces {forced.route}, which cannot run {where}: {error}") from error
    for decision in unforced:
        _reasons.setdefault((decision.op, decision.route, decision.arch), str(error))


def of(op: str, route: str, chip: Chip) -> tuple[str, ...]:
    """Why a route is ruled out for an operation on a chip, if it is."""
    reason = _reasons.get((op, route, chip.arch))
    return () if reason is None else (reason,)


def forget() -> None:
    _reasons.clear()
