"""What the selector answers: a decision, an error or a warning."""

from __future__ import annotations

from dataclasses import dataclass
from textwrap import indent

DEFAULT = "default"  # the source of a decision that follows the built-in order


class RouteError(ValueError):
    """An override is invalid, a forced route cannot run a call, or `TILEWAY_STRICT` forbids a fallback."""


class RouteWarning(UserWarning):
    """A GPU call runs on a slower route than it should."""


@dataclass(frozen=True)
class Decision:
    """The route that a call takes, and why.

    Attributes:
        op: The operation's name.
        route: The route that runs it.
        arch: The chip, such as "sm90", or "cpu".
        source: "default", "use_route", the variable or file that forced the route, or tuned.toml if that preferred it.
        refused: All the reasons of each route that cannot take the call.
        notes: What else is worth knowing, such as a copy that the route makes.
        stages: The decisions of the stages that this call runs, in order.
    """

    op: str
    route: str
    arch: str
    source: str
    refused: dict[str, list[str]]
    notes: tuple[str, ...] = ()
    stages: tuple[Decision, ...] = ()

    def route_of(self, stage_name: str) -> str:
        """The route of one stage. Raises `KeyError` if this call does not run that stage."""
        for stage in self.stages:
            if stage.op == stage_name:
                return stage.route
        raise KeyError(f"this call of {self.op} has no stage {stage_name!r}, only {[s.op for s in self.stages]}")

    def __str__(self) -> str:
        details = [f"{route} refuses: {'; '.join(reasons)}" for route, reasons in self.refused.items()]
        details += [f"note: {note}" for note in self.notes]
        details += map(str, self.stages)
        heading = f"{self.op}: {self.route} on {self.arch} ({self.source})"
        return "\n".join([heading, *(indent(detail, "  ") for detail in details)])
