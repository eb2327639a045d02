"""The `tileway::` namespace of torch operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor

from tileway.ops import plans
from tileway.ops.plans import Plan, Planner, Plans
from tileway.runtime import torch_compat

P = ParamSpec("P")
R = TypeVar("R")

# Each operator has a library of its own. A module whose import was interrupted can then define its operators again.
_libraries: dict[str, Any] = {}


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers an operator that runs `run` on every device and `fake` while tracing.

    This costs 9 µs a call, against 22 for `torch.library.custom_op`.
    """
    name = schema.partition("(")[0]
    qualified = f"tileway::{name}"

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if torch_compat.is_forward_ad_active():  # Torch would give a tangent of zeros.
            raise NotImplementedError(f"{qualified} has no forward-mode derivative")
        return run(*args, **kwargs)

    if qualified in _libraries:
        torch_compat.unregister(_libraries.pop(qualified))
    library = _libraries[qualified] = torch.library.Library("tileway", "FRAGMENT")  # type: ignore[no-untyped-call]
    library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
    library.impl(name, guarded, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(qualified, fake, lib=library)
    return getattr(torch.ops.tileway, name).default


def home_of(operator: Any) -> Any:
    """The `torch.library.Library` that holds an operator's registrations."""
    return _libraries[operator.name()]


class Operator:
    """A torch operator whose calls run plans.

    Tracers, modes and transforms see `dispatched`. An eager call that none of them watches skips the dispatcher and
    torch's generic autograd wrapper, which together cost several times as much as a plan.
    """

    def __init__(self, schema: str, planner: Planner, fake: Callable[..., Any], *, is_brief: bool = False) -> None:
        self._planner, self._is_brief = planner, is_brief
        self._eager = Plans(self._plan_eager, is_brief=is_brief)
        self._recorded: Any = None
        self.dispatched = define(schema, Plans(planner, is_brief=is_brief).run, fake)

    def __call__(self, *arguments: Any) -> Any:
        plan = None if torch_compat.is_dispatcher_watched() else self._eager.find(arguments)
        return self.dispatched(*arguments) if plan is None else plan(arguments)

    def _plan_eager(self, *arguments: Any) -> Plan:
        if not plans.trains(*arguments):
            return self._planner(*arguments)
        if self._recorded is None:
            return lambda each: self.dispatched(*each)
        with torch.no_grad():
            plan = self._planner(*arguments)
        return lambda each: self._recorded.apply(*each, plan)

    def differentiate(
        self, gradients: Callable[..., Any], save: Callable[..., None] | None = None, backward: Operator | None = None
    ) -> None:
        """Gives it the gradients that `gradients` computes, if need be by calling the operator `backward`."""
        name = self.dispatched.name()

        def forward(ctx: Any, *arguments: Any) -> Any:
            inputs, plan = arguments[:-1], arguments[-1]
            output = plan(inputs)
            if save is not None:
                save(ctx, inputs, output)
            return output

        def twice(*_: Any) -> NoReturn:
            raise RuntimeError(f"{name} has no second derivative")

        methods = {
            "forward": staticmethod(forward),
            "backward": staticmethod(lambda *given: (*gradients(*given), None)),
        }
        self._recorded = type(name, (torch.autograd.Function,), methods)
        torch.library.register_autograd(self.dispatched, gradients, setup_context=save, lib=home_of(self.dispatched))
        if backward is not None:
            torch.library.register_autograd(backward.dispatched, twice, lib=home_of(backward.dispatched))

    def function(self, check: Callable[..., Sequence[Any]], *, after_forced: int = 0) -> Callable[..., Any]:
        """The body of a public function that gives this operator's results.

        `check` turns the function's arguments into the operator's, but for `forced()`, and leaves each tensor in its
        place. It runs once for each plan. The schema has `after_forced` of them after `forced`, since a released
        operator can only gain arguments at its end.
        """

        def of_operator(arguments: plans.Arguments) -> plans.Arguments:
            checked = [*check(*arguments[:-1])]
            place = len(checked) - after_forced
            return *checked[:place], arguments[-1], *checked[place:]

        def planner(*arguments: Any) -> Plan:
            checked = of_operator(arguments)
            run, settings = self._plan_eager(*checked), tuple(None if isinstance(x, Tensor) else x for x in checked)
            places = [place if isinstance(x, Tensor) else len(arguments) + place for place, x in enumerate(checked)]
            merged = plans.picker(places)
            return lambda each: run(merged(each + settings))

        def dispatched(*arguments: Any) -> Any:
            return self.dispatched(*of_operator(arguments))

        return plans.eager(Plans(planner, is_brief=self._is_brief), dispatched)


def without_autocast(function: Callable[P, R]) -> Callable[P, R]:
    """Keeps the caller's autocast from lowering the fp32 matmuls of a reference route."""

    @wraps(function)
    def exact(*args: P.args, **kwargs: P.kwargs) -> R:
        with torch_compat.no_autocast():
            return function(*args, **kwargs)

    return exact
