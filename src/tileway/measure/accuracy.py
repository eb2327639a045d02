"""The accuracy rule: against float64, err at most twice as much as plain PyTorch does in the same dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

Function = Callable[..., Tensor | tuple[Tensor, ...]]

# With `precision="int8"` these relative L2 errors take the rule's place.
INT8_ON_NOISE = 0.045
INT8_ON_HARD_INPUTS = 0.06  # such as keys with a large mean, or an attention sink
INT8_LSE = 0.01


@dataclass(frozen=True)
class Deviation:
    """How far one result is from the truth, and how far it may be. Both are relative L2 errors."""

    name: str
    error: float
    limit: float
    is_8_bit: bool = False

    @property
    def ok(self) -> bool:
        """Whether the error is finite and within its limit."""
        return math.isfinite(self.error) and self.error <= self.limit

    def __str__(self) -> str:
        return f"{self.name} errs by {self.error:.2e} (limit {self.limit:.2e})"


def relative_error(result: Tensor, truth: Tensor) -> float:
    """The relative L2 error, or the absolute one if the truth is all zeros.

    Equal infinities agree, as in the `lse` of an empty row. A NaN or another shape is infinitely wrong.
    """
    if result.shape != truth.shape:
        return math.inf
    result, truth = result.detach().to(truth.device, torch.float64), truth.detach().double()
    distance = torch.where(result == truth, 0, result - truth).norm().item()
    size = torch.where(truth.isfinite(), truth, 0).norm().item()
    return distance / (size or 1.0) if math.isfinite(distance) else math.inf


def against_truth(name: str, result: Tensor, truth: Tensor, limit: float) -> Deviation:
    """Judge by a fixed limit. With a limit of 0 every value must be equal."""
    return Deviation(name, relative_error(result, truth), limit)


def against_plain(
    ours: Function, oracle: Function, inputs: Mapping[str, Tensor], *, backward: bool = True
) -> list[Deviation]:
    """Judge every output of `ours(**inputs)`, and the gradient of every floating-point input, by the accuracy rule.

    `oracle` runs twice: on the inputs in float64 for the truth, and on the inputs as they are for the yardstick.
    The results are named `out`, `out1`, … and `d<input>`. Only the first output carries a gradient. With
    `backward=False` nothing requires grad, and only the outputs are judged.
    """
    results = _results(ours, inputs, backward)
    truths = _results(oracle, _in_float64(inputs), backward)
    yardsticks = _results(oracle, inputs, backward)
    return [
        against_truth(name, results[name], truth, _limit(yardsticks[name], truth)) for name, truth in truths.items()
    ]


def against_limits(
    ours: Function,
    oracle: Function,
    inputs: Mapping[str, Tensor],
    limits: Mapping[str, float],
    *,
    backward: bool = True,
) -> list[Deviation]:
    """As `against_plain`, but with a fixed limit for each result's name."""
    results, truths = _results(ours, inputs, backward), _results(oracle, _in_float64(inputs), backward)
    return [against_truth(name, results[name], truth, limits[name]) for name, truth in truths.items()]


def against_int8_bound(ours: Function, oracle: Function, inputs: Mapping[str, Tensor]) -> list[Deviation]:
    """Judge `ours(**inputs, precision="int8")`, whose inputs are normal noise and whose second output is an `lse`."""
    limits = {"out": INT8_ON_NOISE, "out1": INT8_LSE}
    deviations = against_limits(partial(ours, precision="int8"), oracle, inputs, limits, backward=False)
    return [replace(each, name=f"{each.name} in int8", is_8_bit=True) for each in deviations]


def assert_accurate(deviations: Iterable[Deviation]) -> None:
    """Raise `AssertionError` naming every result that is beyond its limit."""
    if failures := [str(deviation) for deviation in deviations if not deviation.ok]:
        raise AssertionError("; ".join(failures))


def _in_float64(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}


def _limit(yardstick: Tensor, truth: Tensor) -> float:
    # Plain PyTorch can be exact by luck, so a few roundings of the accumulator are always allowed.
    accumulator = torch.promote_types(yardstick.dtype, torch.float32)
    error = relative_error(yardstick, truth)
    if not math.isfinite(error):
        raise ValueError(f"plain PyTorch gives no finite result in {yardstick.dtype}, so it is no yardstick")
    return max(2 * error, 32 * torch.finfo(accumulator).eps)


def _results(function: Function, inputs: Mapping[str, Tensor], backward: bool) -> dict[str, Tensor]:
    leaves = {name: x.detach().requires_grad_(backward) for name, x in inputs.items() if x.is_floating_point()}
    with torch.set_grad_enabled(backward):
        returned = function(**{**inputs, **leaves})
    out, *others = returned if isinstance(returned, tuple) else (returned,)
    outputs = {"out": out, **{f"out{index}": other for index, other in enumerate(others, start=1)}}
    if not backward:
        return outputs
    # Drawn in bf16, whose values the wider types hold too, so that all three runs get the same upstream gradient.
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(out)
    gradients = torch.autograd.grad(out, list(leaves.values()), upstream, materialize_grads=True)
    return outputs | {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
