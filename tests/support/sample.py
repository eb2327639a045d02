"""One call of an operation, in the form that the tests of every family share."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch.utils._pytree import tree_leaves

import tileway
from tileway.measure.accuracy import against_plain, assert_accurate


@dataclass(frozen=True)
class Sample:
    """`function(**inputs, **options)`, where `inputs` are the floating-point tensors.

    `plain` takes the same arguments, and is the yardstick of the accuracy rule.
    """

    function: Callable
    plain: Callable
    inputs: dict
    options: dict
    is_differentiable: bool = True

    def __call__(self, **changes):
        return self.function(**(self.inputs | self.options | changes))

    @property
    def tensors(self):
        return {name: x for name, x in (self.inputs | self.options).items() if isinstance(x, torch.Tensor)}

    def given(self, **changes):
        """The same call with some arguments replaced."""
        inputs = {name: x for name, x in changes.items() if name in self.inputs}
        options = {name: x for name, x in changes.items() if name not in inputs}
        return replace(self, inputs=self.inputs | inputs, options=self.options | options)

    def mapped(self, change):
        return self.given(**{name: change(x) for name, x in self.inputs.items()})

    def moved(self, device):
        return self.given(**{name: x.to(device) for name, x in self.tensors.items()})

    def overwrite(self, other):
        """Takes the values of another call of the same shapes, in place."""
        for name, x in self.tensors.items():
            x.copy_(other.tensors[name])

    def planned(self, arch):
        """The decision that this call would get on another chip."""
        on_meta = self.moved("meta")
        return tileway.explain(self.function, **on_meta.inputs, **on_meta.options, arch=arch)

    def truth(self):
        """What `plain` returns in float64."""
        return self.plain(**self.mapped(torch.Tensor.double).inputs, **self.options)

    def wrapped(self, wrap):
        return replace(self, function=wrap(self.function))

    def tracked(self):
        """The same call on new leaves that require grad."""
        return self.mapped(lambda x: x.detach().requires_grad_())

    def results(self, upstream=torch.cos):
        """Every output and gradient by name. `upstream` makes the first output's gradient from its value."""
        tracked = self.tracked() if self.is_differentiable else self
        returned = tracked()
        outputs = tree_leaves(returned)
        results = {f"out{index or ''}": x.detach() for index, x in enumerate(outputs)}
        if outputs[0].requires_grad:
            leaves = list(tracked.inputs.values())
            gradients = torch.autograd.grad(outputs[0], leaves, upstream(results["out"]), materialize_grads=True)
            results |= {f"d{name}": gradient for name, gradient in zip(self.inputs, gradients, strict=True)}
        return results

    def assert_accurate(self):
        """Holds the outputs and the gradients to the accuracy rule."""
        ours, plain = (partial(function, **self.options) for function in (self.function, self.plain))
        assert_accurate(against_plain(ours, plain, self.inputs, backward=self.is_differentiable))
