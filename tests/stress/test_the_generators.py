"""The random calls leave out no argument and no fast route."""

from functools import cache
from inspect import signature

import pytest
import torch

from support.decode import attention
from support.operations import function_of
from support.stress import GENERATORS
from support.stress.dice import FREE, SERIES, Dice
from support.stress.guard import REGULAR, Guard
from tileway.ops.decode.routes import MLA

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


def test_a_series_shares_what_decides_the_kernel_but_not_its_sizes():
    def kinds_and_shapes(first):
        seeds = range(first + FREE, first + FREE + 8)
        calls = [GENERATORS["decode_attention"](Dice(seed, is_small=True, shares_kernels=True)) for seed in seeds]
        inputs = [each.sample.tensors for each in calls if each.sample.inputs["q"].shape[3] != MLA[0]]
        kinds = {(x["q"].shape[3], x["q"].dtype, x["k"].dtype, "k_new" in x, "page_table" in x) for x in inputs}
        return kinds, {x["k"].shape for x in inputs}

    found = [kinds_and_shapes(SERIES * index) for index in range(4)]
    assert all(len(kinds) == 1 < len(shapes) for kinds, shapes in found)
    assert len({kind for kinds, _ in found for kind in kinds}) > 1


def test_the_layouts_of_a_series_vary_and_keep_a_transposed_cache():
    v = attention(40, None, transposed=True).inputs["v"]
    layouts = {Guard().placed(v, Dice(seed), REGULAR).stride() for seed in SEEDS}
    assert len(layouts) > 10
    assert all(key == 1 and (batch | head | channel) % REGULAR == 0 for batch, key, head, channel in layouts)
