"""The layers of a step make the same call on other tensors, so the later ones run the first one's plan.

At a small batch the host's time decides how fast a model generates. Judging the call and looking up its plan take
longer than SDPA does, and than the launch itself.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from math import gcd
from typing import Any, NamedTuple

import torch
from torch import Tensor

import tileway
from tileway.integrations.transformers import pages
from tileway.ops import plans
from tileway.ops.decode import api, ops
from tileway.ops.operands import ALIGNMENT
from tileway.routing import forced
from tileway.runtime import torch_compat

Operands = tuple[Tensor, Tensor, Tensor]


class _First(NamedTuple):
    """A step's first call. It holds none of q, k and v."""

    layer: int
    facts: tuple[object, ...]
    fits: Callable[..., bool]
    views: list[tuple[Any, Any]]  # the shape and strides that `decode_attention` sees of each operand
    plan: plans.Plan
    others: plans.Arguments
    mask: weakref.ref[Tensor] | None  # removes this entry when the mask goes


_firsts: dict[int, _First] = {}  # by the `id` of the step's mask, which may be None


def attend(layer: object, operands: Operands, mask: Tensor | None, *numbers: float | None) -> Tensor | None:
    """The result, if an earlier layer of this step made a call like this one."""
    first = _first(layer, mask)
    if first is None or not first.fits(*operands) or first.facts != _facts(operands, mask, numbers):
        return None
    (q, k, v), (q_view, k_view, v_view) = operands, first.views
    out: Tensor = first.plan((q.as_strided(*q_view), k.as_strided(*k_view), v.as_strided(*v_view), *first.others))
    return out


def remember(layer: object, operands: Operands, mask: Tensor | None, views: Operands, **options: Any) -> None:
    """Takes a call that `decode_attention` has just served, on these `views` of the layer's operands."""
    if torch_compat.is_dispatcher_watched() or not isinstance(layer, int) or _first(layer, mask) is not None:
        return
    if mask is not None and mask.is_inference():
        return
    _firsts.pop(key := id(mask), None)
    is_wrapped = tileway.decode_attention is not api.decode_attention  # A wrapper must see every call.
    is_cast = any(x.dtype != view.dtype for x, view in zip(operands, views, strict=True))
    plan, others = (None, ()) if is_wrapped or is_cast else ops.bind(*views, **options)
    if plan is not None:
        fits = torch_compat.tensor_guard(operands, [x.shape for x in operands], [x.stride() for x in operands])
        facts = _facts(operands, mask, (options["softcap"], options["scale"]))
        watch = None if mask is None else weakref.ref(mask, lambda _: _firsts.pop(key, None))
        _firsts[key] = _First(layer, facts, fits, [(x.shape, x.stride()) for x in views], plan, others, watch)


def begin_step() -> None:
    """Steps without a mask share one key, so another model's entry would pass for that of an earlier layer."""
    _firsts.pop(id(None), None)


def _first(layer: object, mask: Tensor | None) -> _First | None:
    """Coming back to a layer is a new step."""
    if torch_compat.is_dispatcher_watched() or not isinstance(layer, int):
        return None
    first = _firsts.get(id(mask))
    return first if first is not None and layer > first.layer else None


def _facts(operands: Operands, mask: Tensor | None, numbers: tuple[float | None, ...]) -> tuple[object, ...]:
    """What a model could change between two layers, beside the layout of the operands."""
    q, k, v = operands
    addresses = q.data_ptr(), k.data_ptr(), v.data_ptr()
    misalignment = gcd(*addresses) % ALIGNMENT and [address % ALIGNMENT for address in addresses]
    modes = torch.is_grad_enabled(), torch_compat.is_any_autocast_enabled(), torch_compat.is_deterministic()
    return numbers, misalignment, None if mask is None else pages.state(mask), forced(), modes
