"""The random calls leave out no argument and no fast route."""

from functools import cache
from inspect import signature

import pytest
import torch

from support.operations import function_of
from support.stress import GENERATORS
from support.stress.dice import Dice

SEEDS = range(40)
PAIRS = {"k_conv": "k_spatial", "v_conv": "v_spatial"}  # a sample holds their halves


@cache
def samples(name):
    """Of the kinds that a GPU gets. The branch's small calls have no convs."""
    return [GENERATORS[name](Dice(seed, is_small=name != "linear_branch")).sample for seed in SEEDS]


def described(x):
    return repr((x.dtype, x.shape) if isinstance(x, torch.Tensor) else x)


@pytest.mark.parametrize("name", GENERATORS)
def test_every_argument_takes_several_values(name):
    def values(parameter):
        key = PAIRS.get(parameter.name, parameter.name)
        return {described((each.inputs | each.options).get(key, parameter.default)) for each in samples(name)}

    parameters = signature(function_of(name)).parameters.values()
    fixed = {parameter.name for parameter in parameters if len(values(parameter)) == 1}
    assert fixed <= {"out", "norm_weight"}  # `Trial` draws the first, and the head size shapes the second


@pytest.mark.parametrize("name", ["decode_attention", "qat_attention"])
def test_an_h100_also_gets_calls_that_only_triton_takes(name):
    pytest.importorskip("triton")
    assert {sample.planned("sm90").route for sample in samples(name)} == {"cubin", "triton"}
