"""How one call is decided: the first route with no reason to refuse runs, unless an override names another.

The routes are asked in the built-in order, after those that a tuned order prefers.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from tileway.routing import devices, failures, machine, overrides, tuned, variables
from tileway.routing.decision import DEFAULT, Decision, RouteError
from tileway.routing.operation import Operation, Route

if TYPE_CHECKING:
    import torch

REFERENCE = "reference"


class Alert(NamedTuple):
    """A fallback that the user should hear of, unless all of its `causes` have been reported before."""

    message: str
    causes: frozenset[str]


@dataclass
class Resolver:
    """Decides one call and its stages, and gathers the alerts that running them would deserve."""

    chip: devices.Chip
    levels: list[overrides.Level]
    environment: variables.Snapshot
    device: torch.device | None = None  # A planned chip has none.
    orders: tuned.Orders = field(default_factory=dict)
    avoided: frozenset[str] = frozenset()
    alerts: list[Alert] = field(default_factory=list)

    def decide(
        self, operation: Operation[Any], call: Hashable, parents: list[str], parent: Decision | None = None
    ) -> Decision:
        override = overrides.strongest(operation, parents, self.levels)
        wanted, source = (override.route, override.source) if override else (None, DEFAULT)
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
            if route.name in self._order(operation, call):
                source = str(tuned.path())
        implementation = route.on(self.chip)
        lacks = machine.lacks(implementation, self.chip, bool(wanted), self.environment)
        notes = *implementation.notes(call), *lacks.notes
        decision = Decision(operation.name, route.name, self.chip.arch, source, refused, notes)
        return self._with_stages(decision, operation, call, parents)

    def _order(self, operation: Operation[Any], call: Hashable) -> Sequence[str]:
        return self.orders.get(operation.name, ()) if operation.is_tuned(call) else ()

    def _judge(
        self, operation: Operation[Any], call: Hashable, wanted: str | None
    ) -> tuple[Route[Any] | None, dict[str, list[str]], list[str]]:
        """The route that runs, every refusal, and the faults that cost the call a faster route."""
        chosen, refused, costly = None, {}, list[str]()
        preferred = map(operation.route, self._order(operation, call))
        for route in dict.fromkeys((*preferred, *operation.routes)):
            implementation, is_forced = route.on(self.chip), route.name == wanted
            limits, faults, _ = machine.lacks(implementation, self.chip, is_forced, self.environment)
            reasons = [*limits, *implementation.refuses(call)]
            if not is_forced:
                reasons += implementation.declines(call)
                reasons += ["the caller passes it over"] if route.name in self.avoided else []
                faults += failures.of(operation.name, route.name, self.chip)
            if chosen is None and not reasons and (is_forced or not wanted):
                faults = faults or machine.load_faults(implementation, self.chip, self.device)
                costly += faults
                chosen = None if faults else route
            if reasons or faults:
                refused[route.name] = [*reasons, *faults]
        return chosen, refused, costly

    def _alert(self, where: str, route: str, refused: dict[str, list[str]], faults: list[str]) -> None:
        if route == REFERENCE and self.chip.arch not in ("cpu", "meta"):
            message = f"{where} falls back to {route}, which is slow:{_listing(refused) or ' it has no other route'}"
            # A reason that differs only in a number, such as a length, is not news.
            self.alerts.append(Alert(message, frozenset({where + re.sub(r"\b\d+\b", "", message), *faults})))
        elif faults:
            self.alerts.append(Alert(f"{where} falls back to {route}: {'; '.join(faults)}", frozenset(faults)))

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
