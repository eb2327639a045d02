"""How an operation describes itself to the selector."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    import torch

Call = TypeVar("Call", bound=Hashable)
"""The facts of one call that its routes judge. Equal facts get equal decisions, so it holds no tensor."""


def _nothing(_: object) -> Sequence[str]:
    return ()


@dataclass(frozen=True, eq=False)
class Route(Generic[Call]):
    """One way to run an operation.

    `refuses` and `notes` speak of the call alone. The selector adds what the machine lacks, which it derives
    from `cubins` and `triton`. `declines` gives the reasons to pass over a call that the route could run: they
    do not count when it is forced. All three may read the switches in `variables.VARIABLES`.
    """

    name: str
    refuses: Callable[[Call], Sequence[str]] = _nothing
    notes: Callable[[Call], Sequence[str]] = _nothing
    cubins: tuple[str, ...] = ()
    triton: bool = False
    declines: Callable[[Call], Sequence[str]] = _nothing


@dataclass(frozen=True, eq=False)
class Stage(Generic[Call]):
    """A public operation that another one is made of.

    `call` gives the stage's facts from its parent's, or None when that call skips the stage. A `fused` stage runs
    inside the parent's own kernel, so it always has the parent's route.
    """

    operation: Operation[Any]
    call: Callable[[Call], Hashable | None]
    fused: bool = False


@dataclass(frozen=True, eq=False)
class Operation(Generic[Call]):
    """A public function with its routes, fastest first.

    `describe` takes the function's own arguments, checks them as the function does, and launches nothing.
    `cases` names the module whose `CASES[name]` feeds the `routes`, `smoke` and `bench` commands.
    """

    name: str
    routes: tuple[Route[Call], ...]
    describe: Callable[..., tuple[Call, torch.device]]
    cases: str
    stages: tuple[Stage[Call], ...] = ()
