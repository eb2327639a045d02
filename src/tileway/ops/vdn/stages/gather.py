"""The torch operator of `gather_linear_state`. It has no cubin, so its step is not part of `Backend`."""

from __future__ import annotations

from typing import Any, Protocol, cast

from torch import Tensor

from tileway.ops import library
from tileway.ops.vdn.stages import arguments, routes
from tileway.ops.vdn.stages.arguments import Gather
from tileway.ops.vdn.stages.interface import backend
from tileway.routing import select


class Gatherer(Protocol):
    """What `reference.py` and `triton.py` provide beside the steps of `Backend`."""

    def gather_linear_state(self, gather: Gather, out: Tensor) -> None:
        """Fills `out`, which is contiguous and not empty."""


def _allocate(*values: Any) -> Tensor:
    gather = Gather(*values[:-1])
    return gather.prefix.new_empty(gather.prefix.shape, dtype=gather.out_dtype)


def _run(*values: Any) -> Tensor:
    gather, out = Gather(*values[:-1]), _allocate(*values)
    arguments.gather_operator(gather)
    route = select(routes.GATHER_LINEAR_STATE, routes.gather_facts(gather), out.device, values[-1]).route
    if out.numel():
        cast("Gatherer", backend(route)).gather_linear_state(gather, out)
    return out


gather_linear_state = library.define(
    "gather_linear_state(Tensor prefix, Tensor suffix, Tensor alpha, Tensor? text_state, SymInt[] ends, "
    "bool is_bridged, ScalarType out_dtype, str forced) -> Tensor",
    _run,
    _allocate,
)
