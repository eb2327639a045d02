"""Samples of VDN's linear branch. The defaults are small and ragged, and every route takes them."""

from functools import partial

import torch

from support.routes import DEVICE, HAS_GPU
from support.sample import Sample
from tileway import vdn
from tileway.measure.accuracy import assert_accurate
from tileway.measure.families.vdn_branch import oracle
from tileway.measure.families.vdn_branch.shapes import CONVS, Shape, with_convs
from tileway.measure.families.vdn_branch.smoke import judged

CPU = torch.device("cpu")
# The interpreter's time grows with the head size. On a GPU each size is compiled, so the tests keep to the model's.
DIM = 128 if HAS_GPU else 16


def tensors(grid, *, batch=1, heads=1, dim=DIM, dtype=torch.bfloat16, without=()):
    """Every tensor of `linear_branch`, named as `with_convs` takes them."""
    drawn = Shape("sample", grid, heads, dim, dtype, batch).inputs(CPU)
    return {name: x.to(DEVICE) for name, x in drawn.items() if name not in without}


def flat(grid=(7, 3, 5), *, batch=1, heads=1, dim=DIM, dtype=torch.bfloat16, without=(), **options):
    """A call in which every tensor is an input, and so gets a gradient. Both scans are read by default."""
    inputs = tensors(grid, batch=batch, heads=heads, dim=dim, dtype=dtype, without=without)
    ours, truth = (partial(with_convs, each.linear_branch) for each in (vdn, oracle))
    return Sample(ours, truth, inputs, {"grid": grid, "chunk": 2, "radius": 1} | options)


# Triton's interpreter takes many seconds over a conv, so a test with one is marked heavy.
bare = partial(flat, without=CONVS)


class Paired(Sample):
    """A call of `linear_branch` itself. Its convs are options, since they are pairs and not tensors."""

    @property
    def convs(self):
        return {name: pair for name, pair in self.options.items() if name.endswith("_conv")}

    def moved(self, device):
        convs = {name: [x.to(device) for x in pair] for name, pair in self.convs.items()}
        return super().moved(device).given(**convs)

    def overwrite(self, other):
        super().overwrite(other)
        for name, pair in self.convs.items():
            for x, new in zip(pair, other.options[name], strict=True):
                x.copy_(new)


def branch(batch=2, heads=2):
    grid = (5, 3, 5)
    inputs = tensors(grid, batch=batch, heads=heads, without=() if HAS_GPU else CONVS)
    weights = with_convs(dict, **{name: inputs.pop(name) for name in (*CONVS, "norm_weight") if name in inputs})
    return Paired(vdn.linear_branch, oracle.linear_branch, inputs, {"grid": grid, "chunk": 2, "radius": 0, **weights})


def prompt(tokens=37, *, batch=2, heads=2, dim=DIM, dtype=torch.bfloat16, **options):
    inputs = Shape("sample", (1, 1, tokens), heads, dim, dtype, batch).prompt(tokens, CPU)
    return Sample(vdn.text_state, oracle.text_state, inputs, options).moved(DEVICE)


def assert_within_limits(sample):
    """Against float64: the output within 1.5%, and every gradient within 3%."""
    ours, truth = (partial(function, **sample.options) for function in (sample.function, sample.plain))
    assert_accurate(judged(ours, truth, sample.inputs))


SAMPLES = {"linear_branch": branch, "text_state": prompt}
