"""Chooses the route that runs each call, and says why. Importing it loads neither torch nor any operation."""

from tileway.routing.decision import Decision, RouteError, RouteWarning
from tileway.routing.operation import Implementation, Operation, Route, Stage
from tileway.routing.overrides import Override, active_overrides, forced, use_route
from tileway.routing.registry import operations, register
from tileway.routing.selector import explain, plan, select, select_steps

__all__ = [
    "Decision",
    "Implementation",
    "Operation",
    "Override",
    "Route",
    "RouteError",
    "RouteWarning",
    "Stage",
    "active_overrides",
    "explain",
    "forced",
    "operations",
    "plan",
    "register",
    "select",
    "select_steps",
    "use_route",
]
