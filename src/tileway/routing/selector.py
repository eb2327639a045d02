"""The selector: it remembers the decisions of calls that run, warns of slow ones once, and explains any call."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from tileway.routing import config, devices, failures, log, machine, overrides, registry, tuned, variables
from tileway.routing.decision import Decision, RouteError, RouteWarning
from tileway.routing.operation import Call, Operation
from tileway.routing.resolver import Alert, Resolver
from tileway.runtime.locks import Lock

if TYPE_CHECKING:
    import torch

_reported: set[str] = set()
_lock = Lock()
_epoch = 0  # It moves on when something other than an override outdates the decisions so far.
_tuned = tuned.Contents()


def select(operation: Operation[Call], call: Call, device: torch.device, forced: str) -> Decision:
    """The decision for a call that is about to run. It is shared between calls, so it must not be changed.

    `forced` is what `forced()` returned in the public wrapper. A slow fallback warns once, or raises
    `RouteError` under `TILEWAY_STRICT`.
    """
    environment = variables.snapshot()
    saved = config.snapshot(environment)
    decision = _select(
        operation, call, device, forced, environment, saved, _read_tuned(), _epoch, len(registry.OPERATIONS)
    )
    failures.selected(operation, decision, device)
    return decision


def select_steps(operation: Operation[Call], call: Call, device: torch.device, forced: str) -> Any:
    """The module that runs the route of `select`."""
    return operation.steps(select(operation, call, device, forced).route, device)


def conditions(may_lag: bool = False) -> Hashable:
    """All that a decision depends on beside the call and `forced()`, for a caller that keeps what it made of one."""
    environment = variables.snapshot()
    return environment, (config.recent if may_lag else config.snapshot)(environment), _epoch


def give_up(uses: Sequence[failures.TritonUse], error: Exception) -> None:
    """Rules out the route whose Triton kernel did not compile or load, so that the next `select` warns and passes it.

    `uses` come from `failures.watching`. Raises `RouteError` if that route was forced.
    """
    failures.record(uses, error)
    _outdate()


# Only a miss can have something new to warn about, and an error is never cached, so it is raised on every call.
# `epoch` and `registered` are only part of the key: a new operation can be the parent of an old one.
@lru_cache(maxsize=4096)
def _select(
    operation: Operation[Any],
    call: Hashable,
    device: torch.device,
    forced: str,
    environment: variables.Snapshot,
    saved: config.Entries,
    preferences: tuned.Contents,
    epoch: int,
    registered: int,
) -> Decision:
    resolver = _resolver(devices.chip_of(device), device, forced, environment, saved, preferences)
    decision = resolver.decide(operation, call, registry.parents(operation.name))
    if variables.strict() and resolver.alerts:
        raise RouteError("\n".join(["TILEWAY_STRICT forbids this fallback:", *(a.message for a in resolver.alerts)]))
    _warn_once(resolver.alerts)
    if preferences.problem:
        _warn_of_the_file(preferences.problem)
    if variables.log():
        log.once(decision)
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
    return plan(operation, call, chip or devices.chip_of(device), device)


def plan(operation: Operation[Call], call: Call, chip: devices.Chip, device: torch.device | None = None) -> Decision:
    """What `explain` answers, for a caller that already has the facts of the call. The result is the caller's own.

    Cubins are loaded, and a tuned order is followed, only on a `device` whose chip is not a planned one.
    """
    environment = variables.snapshot()
    saved, device = config.snapshot(environment), None if chip.planned else device
    resolver = _resolver(chip, device, overrides.forced(), environment, saved, _read_tuned())
    return resolver.decide(operation, call, registry.parents(operation.name))


def reset() -> None:
    """Forgets all decisions, what was learned about the machine, and which warnings were given. For tests."""
    _outdate()
    for cached in (_select, machine.lacks, machine.load_faults):
        cached.cache_clear()
    _reported.clear()
    failures.forget()
    log.forget()


def _outdate() -> None:
    global _epoch  # noqa: PLW0603
    with _lock:
        _epoch += 1


def _read_tuned() -> tuned.Contents:
    """A warm call does not look at tuned.toml. So whichever call finds it changed outdates the plans of all."""
    global _tuned  # noqa: PLW0603
    if (contents := tuned.read()) != _tuned:
        _tuned = contents
        _outdate()
    return contents


def _resolver(
    chip: devices.Chip,
    device: torch.device | None,
    forced: str,
    environment: variables.Snapshot,
    saved: config.Entries,
    preferences: tuned.Contents,
) -> Resolver:
    orders: tuned.Orders = {}
    if preferences.entries and device is not None and chip.capability:
        orders = preferences.orders(devices.model_of(device))
    levels = overrides.levels(forced, environment, saved)
    return Resolver(chip, levels, environment, device, orders, overrides.avoided(forced))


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


def _warn_once(alerts: list[Alert]) -> None:
    with _lock:
        causes, messages = set[str](), []
        for alert in alerts:
            if alert.causes - _reported - causes:
                causes |= alert.causes
                messages.append(alert.message)
        if messages:
            advice = "Force a route with tileway.use_route to accept it, or set TILEWAY_STRICT=1 to make this an error."
            warnings.warn("\n".join([*messages, advice]), RouteWarning, stacklevel=4)
            _reported.update(causes)  # Last, so that a filter that turns the warning into an error does so each time.


def _warn_of_the_file(problem: str) -> None:
    """A tuned order is only a preference, so this is a warning even under `TILEWAY_STRICT`."""
    with _lock:
        if problem not in _reported:
            warnings.warn(f"The tuned order is ignored: {problem}", RouteWarning, stacklevel=4)
            _reported.add(problem)
