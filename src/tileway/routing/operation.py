"""How an operation describes itself to the selector."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from tileway.routing import devices
from tileway.routing.devices import Chip
from tileway.runtime.locks import Lock

if TYPE_CHECKING:
    import torch

Call = TypeVar("Call", bound=Hashable)
"""The facts of one call that its routes judge. Equal facts get equal decisions, so it holds no tensor."""

_importing = Lock()


def _nothing(_: object) -> Sequence[str]:
    return ()


@dataclass(frozen=True, eq=False)
class Implementation(Generic[Call]):
    """What a route runs on one group of chips: on those in `chips`, or by default on any that has its cubins.

    `module` has the steps of the family's interface. It is given by name if it imports Triton. `refuses` and `notes`
    speak of the call alone: the selector adds what the machine lacks, which it derives from `cubins` and `triton`.
    `declines` gives the reasons to pass over a call that could run; they do not count when the route is forced. All
    three may read the switches in `variables.VARIABLES`.
    """

    module: ModuleType | str
    refuses: Callable[[Call], Sequence[str]] = _nothing
    notes: Callable[[Call], Sequence[str]] = _nothing
    cubins: tuple[str, ...] = ()
    triton: bool = False
    declines: Callable[[Call], Sequence[str]] = _nothing
    chips: tuple[tuple[int, int], ...] = ()

    def steps(self) -> Any:
        if not isinstance(self.module, str):
            return self.module
        with _importing:  # Two threads that enter Triton's packages by different doors can deadlock.
            return import_module(self.module)


class Route(Generic[Call]):
    """One way to run an operation, with an implementation for each group of chips."""

    def __init__(self, name: str, *implementations: Implementation[Call]) -> None:
        self.name, self.implementations = name, implementations
        self.cubins = tuple(dict.fromkeys(cubin for each in implementations for cubin in each.cubins))
        self.triton = any(each.triton for each in implementations)
        self.is_fast = bool(self.cubins) or self.triton

    def on(self, chip: Chip) -> Implementation[Call]:
        """The first implementation that is meant for the chip. If none is, the last, which then lacks its cubins."""
        meant = (each for each in self.implementations if chip.capability in each.chips or not each.chips)
        return next(meant, self.implementations[-1])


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
    `cases` names the module whose `CASES[name]` feeds the `routes`, `smoke`, `bench` and `tune` commands.
    `is_tuned` says whether a call is of the kind that `tune` times, and so follows its order.
    """

    name: str
    routes: tuple[Route[Call], ...]
    describe: Callable[..., tuple[Call, torch.device]]
    cases: str
    stages: tuple[Stage[Call], ...] = ()
    is_tuned: Callable[[Call], bool] = lambda _: True

    def route(self, name: str) -> Route[Call]:
        return next(each for each in self.routes if each.name == name)

    def steps(self, route: str, device: torch.device) -> Any:
        """The module that runs this route on a device."""
        return self.route(route).on(devices.chip_of(device)).steps()
