"""One random call: how it is run under guard, and what it is compared with."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from inspect import signature

import torch

import tileway
from support.sample import Sample
from support.stress.guard import Guard
from support.tensors import noise


@dataclass(frozen=True)
class Trial:
    """A call, and the rule that judges it, as `rules.py` describes them.

    With a `multiple`, its activations get only such layouts as share one Triton kernel: they are aligned, their
    innermost axis is dense, and their other strides are multiples of so many elements.
    """

    sample: Sample
    rule: Callable
    multiple: int | None = None

    def placed(self, place):
        """The call with each tensor where `place` puts it."""
        return self.sample.given(**{name: place(x) for name, x in self.sample.tensors.items()})

    def counterpart(self, _results):
        """The call whose results are expected."""
        return self.sample

    def faults(self, dice, route):
        """What is wrong on this route. `reference` is compared with the oracle in float64, and any other with it."""
        if dice.chance(0.2):  # A forward that saves nothing may be another kernel.
            return replace(self, sample=replace(self.sample, is_differentiable=False))._faults(dice, route)
        return self._faults(dice, route)

    def _faults(self, dice, route):
        guard, upstream = Guard(), []
        results = self._guarded(guard, dice, route, upstream)
        other = self.counterpart(results)
        if route == "reference":
            other = other.wrapped(lambda _: other.plain).mapped(torch.Tensor.double)
        with tileway.use_route("reference"):
            expected = other.results(lambda out: upstream[0].to(out.dtype))

        faults = [f"{name} is not contiguous" for name, x in results.items() if not x.is_contiguous()]
        for name, x in expected.items():
            if results[name].shape != x.shape or (route != "reference" and results[name].dtype != x.dtype):
                return [f"{name} is {_described(results[name])}, not {_described(x)}"]
        ratios, damage = self.rule(results, expected), guard.damage()
        # All the numbers reach the host in one sync.
        numbers = torch.stack([x.max().float() for x in (*ratios.values(), *damage.values())]).tolist()
        faults += [_worst(name, x) for (name, x), most in zip(ratios.items(), numbers, strict=False) if not most <= 1]
        counts = zip(damage, numbers[len(ratios) :], strict=True)
        return faults + [f"{count:.0f} bytes {place} were written" for place, count in counts if count]

    def _guarded(self, guard, dice, route, upstream):
        """The results of the call in random layouts. Its upstream gradient is added to `upstream`."""
        place = partial(guard.placed, dice=dice, multiple=self.multiple)

        def draw_upstream(out):
            upstream.append(noise(*out.shape, dtype=out.dtype))
            return place(upstream[0])

        sample = self.placed(place)
        with tileway.use_route(route), guard.allocating():
            results = sample.results(draw_upstream)
            if "out" in signature(sample.function).parameters and dice.chance():
                stale = torch.full_like(results["out"], torch.nan)
                out = place(stale)
                results = sample.given(out=out).results() | {"out": out.clone(memory_format=torch.contiguous_format)}
                out.copy_(stale)  # so that only a write beside it counts
        return results

    @property
    def arguments(self):
        arguments = self.sample.inputs | self.sample.options
        return ", ".join(f"{name}={_described(x)}" for name, x in arguments.items())


def _described(x):
    if not isinstance(x, torch.Tensor):
        return repr(x)
    values = x.tolist() if x.dim() == 1 and len(x) <= 12 and not x.is_floating_point() else ""
    return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}{values}"


def _worst(name, ratios):
    ratios = ratios.cpu().nan_to_num(torch.inf, torch.inf)
    place = [int(index) for index in torch.unravel_index(ratios.argmax(), ratios.shape or (1,))]
    return f"{name} is wrong in {int((ratios > 1).sum())} of {ratios.numel()} places, {ratios.max():.3g}x at {place}"
