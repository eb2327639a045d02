"""Inference-only calls that cost little more than their launch.

All that an operation works out before a launch depends only on the call's signature: shapes, strides, types, devices,
alignment, numbers and overrides. So a `Planner` does it once, and returns a function for any call with that signature.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from itertools import compress
from math import gcd
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from tileway.ops.operands import ALIGNMENT
from tileway.routing import forced, variables
from tileway.routing.selector import conditions

MOST_PLANS = 1024  # for each operation

Plan = Callable[[tuple[Any, ...]], Any]
Planner = Callable[..., Plan]
"""Takes a value of `forced()` and a call's arguments. Its plan takes them as a tuple, and holds on to no tensor."""


class Known(NamedTuple):
    plan: Plan
    fits: Callable[[Hashable, tuple[Any, ...]], bool]
    """True only for settings and arguments of the plan's signature. It saves 2 µs of a lookup's 6."""


class Plans:
    """A planner's latest plans. An error is never kept, so it is raised on every call."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner
        self.known: dict[Hashable, Known] = {}
        self.latest: Known | None = None

    def find(self, overrides: str, arguments: tuple[Any, ...]) -> Plan | None:
        """None unless each argument is a plain tensor, a number or None."""
        settings = overrides, conditions(), _C._get_deterministic_algorithms(), _C.is_grad_enabled()
        if (latest := self.latest) and latest.fits(settings, arguments):
            return latest.plan
        facts: list[Any] = [*settings]
        try:
            for x in arguments:
                if x is None:
                    facts.append(None)
                elif (kind := type(x)) is Tensor or kind is Parameter:
                    facts += x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT, x.requires_grad
                    if x.is_neg():  # its memory holds other values than it does
                        return None
                elif kind is float or kind is int or kind is bool or isinstance(x, Real):
                    facts += kind, x  # 1, 1.0 and True are equal, but not equally valid
                else:
                    return None
        except RuntimeError:  # a sparse, nested or wrapped tensor has no strides or no address
            return None
        self.latest = known = self.known.get(signature := tuple(facts))
        return known.plan if known else self._add(signature, overrides, arguments)

    def _add(self, signature: tuple[Any, ...], overrides: str, arguments: tuple[Any, ...]) -> Plan | None:
        if isinstance(arguments[0], Tensor) and arguments[0].is_meta:
            return None
        plan = self.planner(overrides, *arguments)
        if signature[1] != conditions(is_exact=True):  # the planner saw a newer routes.toml than the signature did
            return plan
        # A cache that grows never repeats a signature. Starting afresh needs no lock, and no bookkeeping on a hit.
        if len(self.known) >= MOST_PLANS:
            self.known.clear()
        self.known[signature] = Known(plan, _guard(signature[:4], arguments))
        return plan


def _guard(settings: Hashable, arguments: tuple[Any, ...]) -> Callable[[Hashable, tuple[Any, ...]], bool]:
    """Dynamo's guard compares in C++ all that a signature holds of a tensor, but for its alignment."""
    kinds = tuple(map(type, arguments))
    is_tensor, is_other = ([isinstance(x, Tensor) == wanted for x in arguments] for wanted in (True, False))
    tensors, others = (tuple(compress(arguments, mask)) for mask in (is_tensor, is_other))
    if gcd(*map(Tensor.data_ptr, tensors)) % ALIGNMENT:
        return lambda *_: False
    are_alike = _C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check

    def fits(now: Hashable, each: tuple[Any, ...]) -> bool:
        return (
            now == settings
            and tuple(map(type, each)) == kinds
            and tuple(compress(each, is_other)) == others
            and are_alike(*(given := tuple(compress(each, is_tensor))))
            and not gcd(*map(Tensor.data_ptr, given)) % ALIGNMENT
        )

    return fits


def eager(planner: Planner, dispatched: Callable[..., Any]) -> Callable[..., Any]:
    """A public function's body. It skips torch's dispatcher, which costs 9 µs, unless something is watching that."""
    find = Plans(planner).find

    def call(*arguments: Any) -> Any:
        is_watched = (
            is_dynamo_compiling()
            or _C._len_torch_dispatch_stack()
            or _C._is_torch_function_mode_enabled()
            or _C._are_functorch_transforms_active()
            or _C._is_tracing()
            or forward_ad._current_level >= 0
        )
        plan = None if is_watched else find(forced(), arguments)
        return dispatched(*arguments) if plan is None else plan(arguments)

    return call


def operator(planner: Planner) -> Callable[..., Any]:
    """The body of a torch operator whose last argument is a value of `forced()`."""
    find = Plans(planner).find

    def call(*values: Any) -> Any:
        arguments, overrides = values[:-1], values[-1]
        return (find(overrides, arguments) or planner(overrides, *arguments))(arguments)

    return call


def checks_values(device: torch.device) -> bool:
    """Whether a plan is to check its indices on every call: where that costs no sync, or the user asks for it."""
    return device.type == "cpu" or variables.check()


def allocator(like: Tensor) -> Callable[[], Tensor]:
    """What makes an empty tensor of this shape, strides, dtype and device."""
    shape, strides, dtype, device = tuple(like.shape), like.stride(), like.dtype, like.device
    anywhere = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
    # Inductor's allocator parses no arguments and skips the dispatcher, but serves the current GPU alone.
    quick = getattr(_C._dynamo.guards, f"_empty_strided_{device.type}", None)
    if quick is None or device.type not in ("cpu", "cuda"):
        return anywhere
    here, index = partial(quick, shape, strides, dtype), device.index
    return here if device.type == "cpu" else lambda: here() if _C._cuda_getDevice() == index else anywhere()
