"""Plans: what makes a repeated call cost little more than its launches.

All that an operation works out before a launch depends only on the call's signature: shapes, strides, types, devices,
alignment, numbers and overrides. So a planner checks the arguments, selects the route and prepares its launches once,
and returns a plan for any call with that signature.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from math import gcd
from numbers import Real
from operator import itemgetter
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar
from weakref import WeakSet

import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from tileway.kernels_triton.common.launch import CompileError
from tileway.ops.operands import ALIGNMENT
from tileway.routing import failures, forced, variables
from tileway.routing.selector import conditions, give_up
from tileway.runtime import streams, tables
from tileway.runtime.torch_compat import is_deterministic, is_dispatcher_watched, tensor_guard

Tensors = TypeVar("Tensors")
Result = TypeVar("Result")
Settings = ParamSpec("Settings")

MOST_PLANS = 1024  # for each operator
_SEQUENCES = (tuple, list, torch.Size)

Arguments = tuple[Any, ...]
Plan = Callable[[Arguments], Any]
Planner = Callable[..., Plan]
"""Takes a call's arguments, with a value of `forced()` among them. Its plan takes them as a tuple."""


class Growth(NamedTuple):
    """Tensors whose first two axes may grow from call to call, such as a KV cache, under one plan.

    Those lengths and the strides are no part of the signature. `facts` stands in for them: it gives all that the plan
    assumes of them. The plan reads the rest on each call.
    """

    places: tuple[int, ...] = ()  # among the arguments
    facts: Callable[[Arguments], Hashable] = len


NO_GROWTH = Growth()


class _Known(NamedTuple):
    plan: Plan
    fits: Callable[[Hashable, Arguments], bool]  # True only for the plan's signature, and quicker than a lookup.


class Plans:
    """A planner's latest plans. An error is never kept, so it is raised on every call.

    A call that `is_brief` lasts microseconds, and looks at routes.toml only now and then.
    """

    def __init__(self, planner: Planner, *, is_brief: bool = False, growth: Growth = NO_GROWTH) -> None:
        self.planner, self.is_brief, self.growth = planner, is_brief, growth
        self.known: dict[Hashable, _Known] = {}
        self.latest: _Known | None = None
        _all_plans.add(self)

    def find(self, arguments: Arguments) -> Plan | None:
        """The plan for these arguments, or None if they have no signature."""
        if (is_recording := is_grad_enabled()) and torch.is_inference_mode_enabled():
            return None  # The dispatcher records nothing here, but an autograd function would.
        settings = conditions(self.is_brief), is_deterministic(), is_recording
        if (latest := self.latest) and latest.fits(settings, arguments):
            return latest.plan
        if (signature := _signature(settings, arguments, self.growth)) is None:
            return None
        self.latest = known = self.known.get(signature)
        if known:
            return known.plan
        plan = self.make(arguments)
        if settings[0] == conditions():  # Otherwise the planner saw a newer file than the signature did.
            if len(self.known) >= MOST_PLANS:  # Starting afresh needs no lock, and no bookkeeping on a hit.
                self.known.clear()
            self.known[signature] = _Known(plan, _guard(settings, arguments, self.growth))
        return plan

    def run(self, *arguments: Any) -> Any:
        """The body of a torch operator."""
        return (self.find(arguments) or self.make(arguments))(arguments)

    def make(self, arguments: Arguments) -> Plan:
        with failures.watching() as uses:
            plan, first = self.planner(*arguments), arguments[0]
        if uses:
            plan = partial(self._run_or_fall_back, plan, uses)
        return streams.in_one_order(plan, first.device.index) if getattr(first, "is_cuda", False) else plan

    def _run_or_fall_back(self, plan: Plan, uses: Sequence[failures.TritonUse], arguments: Arguments) -> Any:
        """Runs a plan that has Triton kernels. If one of them does not compile or load, the call starts again.

        That is safe: a plan writes to the caller's tensors only in its last launch, even when `out` is an input.
        """
        try:
            return plan(arguments)
        except CompileError as error:
            give_up(uses, error)
        return self.make(arguments)(arguments)  # By now the error has let go of the first attempt's tensors.


_all_plans: WeakSet[Plans] = WeakSet()


def forget() -> None:
    """Drops every plan, and with it the index tables that it holds."""
    for plans in list(_all_plans):
        plans.known.clear()
        plans.latest = None


tables.after_eviction.append(forget)


def _signature(settings: Hashable, arguments: Arguments, growth: Growth) -> Hashable | None:
    facts: list[Any] = [settings]
    try:
        for place, x in enumerate(arguments):
            if (kind := type(x)) is Tensor or kind is Parameter:
                if x.is_meta or x.is_neg():  # The memory of a negative view holds other values than it does.
                    return None
                layout = (x.dim(), x.shape[2:]) if place in growth.places else (x.shape, x.stride())
                facts += layout, x.dtype, x.device, x.data_ptr() % ALIGNMENT, x.requires_grad
            elif x is None or kind in (float, int, bool, str, torch.dtype) or isinstance(x, Real):
                facts += kind, x  # 1, 1.0 and True are equal, but not equally valid.
            elif kind in _SEQUENCES:
                facts += kind, repr(x)
            else:
                return None
        return *facts, growth.facts(arguments)
    except (RuntimeError, ValueError, IndexError, AttributeError):
        return None  # A sparse or nested tensor has no strides, and a bad argument may be anything.


def _guard(settings: Hashable, arguments: Arguments, growth: Growth) -> Callable[[Hashable, Arguments], bool]:
    kinds = tuple(map(type, arguments))
    places = [place for place, x in enumerate(arguments) if isinstance(x, Tensor)]
    tensors_of = picker(places)
    sequences_of = picker([place for place, kind in enumerate(kinds) if kind in _SEQUENCES])
    others_of = picker([place for place, x in enumerate(arguments) if isinstance(x, (Real, str, torch.dtype))])
    if gcd(*map(Tensor.data_ptr, tensors_of(arguments))) % ALIGNMENT:
        return lambda *_: False

    sizes: list[list[int | None]] = [list(x.shape) for x in tensors_of(arguments)]
    strides: list[list[int | None]] = [list(x.stride()) for x in tensors_of(arguments)]
    are_same = tensor_guard(tensors_of(arguments), sizes, strides)
    for index, place in enumerate(places):
        if place in growth.places:
            sizes[index][:2], strides[index] = (None, None), [None] * len(strides[index])
    have_grown = tensor_guard(tensors_of(arguments), sizes, strides)
    others, sequences = others_of(arguments), repr(sequences_of(arguments)) if sequences_of(arguments) else ""
    facts_of, facts = growth.facts, growth.facts(arguments)

    def fits(now: Hashable, each: Arguments) -> bool:
        return (
            now == settings
            and tuple(map(type, each)) == kinds
            and others_of(each) == others
            and (are_same(*(tensors := tensors_of(each))) or (have_grown(*tensors) and facts_of(each) == facts))
            and not gcd(*map(Tensor.data_ptr, tensors)) % ALIGNMENT
            and (not sequences or repr(sequences_of(each)) == sequences)
        )

    return fits


def picker(places: Sequence[int]) -> Callable[[Arguments], Arguments]:
    """A quick function that gives the arguments at these places, as a tuple."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


def eager(plans: Plans, dispatched: Callable[..., Any]) -> Callable[..., Any]:
    """The body of a public function. Its planner, and `dispatched`, get its arguments and then `forced()`.

    Torch's dispatcher costs 9 µs, so `dispatched` runs only when something watches it, or there is no signature.
    """
    find = plans.find

    def call(*given: Any) -> Any:
        arguments = *given, forced()
        plan = None if is_dispatcher_watched() else find(arguments)
        return dispatched(*arguments) if plan is None else plan(arguments)

    return call


def trains(*arguments: object) -> bool:
    """Whether autograd records a call with these arguments."""
    return torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in arguments)


def checks_values(device: torch.device) -> bool:
    """Whether a plan is to check its indices on every call: where that costs no sync, or the user asks for it."""
    return device.type == "cpu" or variables.check()


def as_is(
    step: Callable[Concatenate[Tensors, Settings], Result],
) -> Callable[Concatenate[Tensors, Settings], Callable[[Tensors], Result]]:
    """The `prepare` of a step that has nothing to work out ahead of a call."""

    def prepare(_: Tensors, /, *args: Settings.args, **kwargs: Settings.kwargs) -> Callable[[Tensors], Result]:
        return lambda tensors: step(tensors, *args, **kwargs)

    return prepare
