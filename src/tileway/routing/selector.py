"""The selector: the first route with no reason to refuse runs, unless an override names another."""

from __future__ import annotations

import re
import threading
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from tileway.routing import config, devices, machine, overrides, registry, variables
from tileway.routing.decision import Decision, RouteError, RouteWarning
from tileway.routing.operation import Call, Operation, Route

if TYPE_CHECKING:
    import torch

REFERENCE = "reference"


class _Alert(NamedTuple):
    """A fallback that the user should hear of, unless all of its `causes` have been reported before."""

    message: str
    causes: frozenset[str]


_reported: set[str] = set()
_reporting = threading.RLock()
_resets = 0


def select(operation: Operation[Call], call: Call, device: torch.device, forced: str) -> Decision:
    """The decision for a call that is about to run. It is shared between calls, so it must not be changed.

    `forced` is what `forced()` returned in the public wrapper. A slow fallback warns once, or raises
    `RouteError` under `TILEWAY_STRICT`.
    """
    environment = variables.snapshot()
    saved = config.snapshot(environment)
    return _select(operation, call, device, forced, environment, saved, len(registry.OPERATIONS))


def conditions(*, is_exact: bool = False) -> Hashable:
    """All that a decision depends on beside the call and `forced()`, for a caller that keeps what it made of one."""
    environment = variables.snapshot()
    return environment, (config.snapshot if is_exact else config.recent)(environment), _resets


# Only a miss can have something new to warn about, and an error is never cached, so it is raised on every call.
# `registered` is only part of the key: a new operation can be the parent of an old one.
@lru_cache(maxsize=4096)
def _select(
    operation: Operation[Any],
    call: Hashable,
    device: torch.device,
    forced: str,
    environment: variables.Snapshot,
    saved: config.Entries,
    registered: int,
) -> Decision:
    resolver = _Resolver(devices.chip_of(device), overrides.levels(forced, environment, saved), environment)
    decision = resolver.decide(operation, call, registry.parents(operation.name))
    if variables.strict() and resolver.alerts:
        raise RouteError("\n".join(["TILEWAY_STRICT forbids this fallback:", *(a.message for a in resolver.alerts)]))
    _warn_once(resolver.alerts)
    return decision


def explain(fn: Callable[..., object], /, *args: Any, arch: str | None = None, **kwargs: Any) -> Decision:
    """Says which route `fn(*args, **kwargs)` would take, and why. It launches nothing and never warns.

    Args:
        fn: A tileway operation, such as `tileway.vsa`.
        *args: Its arguments. Only shapes, strides, types and devices are read.
        arch: Plan for this chip, such as "sm100", whatever the tensors' device. Meta tensors will do.
        **kwargs: Its keyword arguments.

    Raises:
        RouteError: If an override is invalid, or forces a route that cannot run the call.
    """
    operation = _operation_of(fn)
    chip = None if arch is None else devices.parse_arch(arch)
    call, device = operation.describe(*args, **kwargs)
    if chip is None and device.type == "meta":
        raise RouteError('meta tensors are on no chip: name the one to plan for, as in arch="sm90"')
    return plan(operation, call, chip or devices.chip_of(device))


def plan(operation: Operation[Call], call: Call, chip: devices.Chip) -> Decision:
    """What `explain` answers, for a caller that already has the facts of the call. The result is the caller's own."""
    environment = variables.snapshot()
    levels = overrides.levels(overrides.forced(), environment, config.snapshot(environment))
    return _Resolver(chip, levels, environment).decide(operation, call, registry.parents(operation.name))


def reset() -> None:
    """Forgets all decisions, what was learned about the machine, and which warnings were given. For tests."""
    global _resets  # noqa: PLW0603
    _resets += 1
    for cached in (_select, machine.lacks, machine.load_faults):
        cached.cache_clear()
    _reported.clear()


def _operation_of(fn: object) -> Operation[Any]:
    known = ", ".join(sorted(registry.OPERATIONS))
    if not callable(fn):
        raise TypeError(f"explain: fn is {fn!r}, expected the function itself. Those with routes are {known}")
    name = getattr(fn, "__name__", repr(fn))
    operation = registry.OPERATIONS.get(name)
    # The name alone would let another library's function of that name pass for ours.
    if operation is None or _package(fn) not in ("tileway", _package(operation.describe)):
        origin = "has no routes" if _package(fn) == "tileway" else "is not a tileway operation"
        raise RouteError(f"explain: {name} {origin}. The operations with routes are {known}")
    return operation


def _package(fn: object) -> str:
    return str(getattr(fn, "__module__", "")).partition(".")[0]


def _warn_once(alerts: list[_Alert]) -> None:
    with _reporting:
        causes, messages = set[str](), []
        for alert in alerts:
            if alert.causes - _reported - causes:
                causes |= alert.causes
                messages.append(alert.message)
        if messages:
            advice = "Force a route with tileway.use_route to accept it, or set TILEWAY_STRICT=1 to make this an error."
            warnings.warn("\n".join([*messages, advice]), RouteWarning, stacklevel=4)
            _reported.update(causes)  # Last, so that a filter that turns the warning into an error does so each time.


@dataclass
class _Resolver:
    """Decides one call and its stages, and gathers the alerts that running them would deserve."""

    chip: devices.Chip
    levels: list[overrides.Level]
    environment: variables.Snapshot
    alerts: list[_Alert] = field(default_factory=list)

    def decide(
        self, operation: Operation[Any], call: Hashable, parents: list[str], parent: Decision | None = None
    ) -> Decision:
        override = overrides.strongest(operation, parents, self.levels)
        wanted, source = (override.route, override.source) if override else (None, "default")
        if not override and parent and parent.route == REFERENCE and REFERENCE in (r.name for r in operation.routes):
            wanted, source = REFERENCE, parent.source
        route, refused, faults = self._judge(operation, call, wanted)

        where = f"{operation.name} on {self.chip.arch}"
        if route is None and wanted:
            raise RouteError(f"{source} forces {wanted}, which cannot run {where}: {'; '.join(refused[wanted])}")
        if route is None:
            raise RouteError(f"no route can run {where}:{_listing(refused)}")
        if not wanted:
            self._alert(where, route.name, refused, faults)
        decision = Decision(operation.name, route.name, self.chip.arch, source, refused, tuple(route.notes(call)))
        return self._with_stages(decision, operation, call, parents)

    def _judge(
        self, operation: Operation[Any], call: Hashable, wanted: str | None
    ) -> tuple[Route[Any] | None, dict[str, list[str]], list[str]]:
        """The route that runs, every refusal, and the faults that cost the call a faster route."""
        chosen, refused, costly = None, {}, list[str]()
        for route in operation.routes:
            is_forced = route.name == wanted
            limits, faults = machine.lacks(route, self.chip, is_forced, self.environment)
            reasons = [*limits, *route.refuses(call), *(() if is_forced else route.declines(call))]
            if chosen is None and not reasons and (is_forced or not wanted):
                faults = faults or machine.load_faults(route, self.chip)
                costly += faults
                chosen = None if faults else route
            if reasons or faults:
                refused[route.name] = [*reasons, *faults]
        return chosen, refused, costly

    def _alert(self, where: str, route: str, refused: dict[str, list[str]], faults: list[str]) -> None:
        if route == REFERENCE and self.chip.arch not in ("cpu", "meta"):
            message = f"{where} falls back to {route}, which is slow:{_listing(refused) or ' it has no other route'}"
            # A reason that differs only in a number, such as a length, is not news.
            self.alerts.append(_Alert(message, frozenset({where + re.sub(r"\b\d+\b", "", message), *faults})))
        elif faults:
            self.alerts.append(_Alert(f"{where} falls back to {route}: {'; '.join(faults)}", frozenset(faults)))

    def _with_stages(
        self, decision: Decision, operation: Operation[Any], call: Hashable, parents: list[str]
    ) -> Decision:
        lineage, stages = [operation.name, *parents], []
        for stage in operation.stages:
            facts = stage.call(call)
            if facts is None:
                continue
            if stage.fused:
                fused = replace(decision, op=stage.operation.name, notes=(f"runs inside {operation.name}",))
                stages.append(self._with_stages(fused, stage.operation, facts, lineage))
            else:
                stages.append(self.decide(stage.operation, facts, lineage, decision))
        return replace(decision, stages=tuple(stages))


def _listing(refused: dict[str, list[str]]) -> str:
    return "".join(f"\n  {route} refuses: {'; '.join(reasons)}" for route, reasons in refused.items())
