"""What an integration asks of routing, so that it restates no route's rules and spells no override."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import torch

from tileway.routing import devices, overrides, registry, variables
from tileway.routing.resolver import REFERENCE, Resolver

Example = Callable[..., Sequence[object]]

# Hopper has every route, so the answer is about the call alone. A lesser chip gets the selector's usual warning.
_CHIP = devices.parse_arch("sm90")


def fast_route_predicate(op: str, example: Example) -> Callable[..., bool]:
    """Makes `predicate(dtype, *sizes)`, which says whether a fast route of `op` takes a call on a GPU.

    Overrides do not count: they choose among tileway's routes, after the host has chosen tileway. Each answer is
    cached, and `torch.compile` takes it as a constant, so the sizes should be head sizes and never lengths.

    Args:
        op: The operation's name.
        example: `example(empty, *sizes)` gives the positional arguments of a small call with those sizes.
            `empty(*shape)` makes a meta tensor of the dtype.
    """

    @lru_cache(maxsize=256)
    def cached(dtype: torch.dtype, sizes: tuple[int, ...]) -> bool:
        # torch's modes belong to a thread. On the caller's, `torch.export` would record the example in its graph.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(_has_fast_route, op, example, dtype, sizes).result()

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def constant(dtype: torch.dtype, *sizes: int) -> bool:
        return cached(dtype, sizes)

    def predicate(dtype: torch.dtype, *sizes: int) -> bool:
        answer: bool = constant(dtype, *map(operator.index, sizes))  # `index` makes a symbolic size concrete.
        return answer

    return predicate


def _has_fast_route(op: str, example: Example, dtype: torch.dtype, sizes: tuple[int, ...]) -> bool:
    operation = registry.operations()[op]
    try:
        call, _ = operation.describe(*example(partial(torch.empty, dtype=dtype, device="meta"), *sizes))
    except (TypeError, ValueError):  # The operation itself takes no such dtype or size.
        return False
    # This is `selector.plan` with no overrides.
    return Resolver(_CHIP, [], variables.snapshot()).decide(operation, call, []).route != REFERENCE


def with_outer_route(forced: str, route: str) -> str:
    """A value of `forced()` with one more `use_route` block around the others."""
    return f"{forced};={route}"


def avoiding(forced: str, route: str) -> str:
    """A value of `forced()` under which a call takes this route only if it is forced, and otherwise the next."""
    return f"{forced};{overrides.AVOID}{route}"
