"""A result depends on its arguments alone: not on earlier calls, and not on torch's defaults."""

import math

import pytest
import torch

from support.operations import LARGE, in_every_form, on_their_routes
from support.tensors import assert_same
from tileway.ops import plans
from tileway.runtime import tables

pytestmark = [pytest.mark.usefixtures("route"), pytest.mark.heavy]


@in_every_form
def test_a_forward_is_repeatable_in_any_mode(sample):
    assert_same(sample(), sample())


@pytest.mark.gpu
@on_their_routes(LARGE)
def test_the_same_bits_every_time(name, request):
    large = LARGE[name]()
    assert_same([large() for _ in range(4)], [large()] * 4)
    request.getfixturevalue("deterministic")
    assert_same([large.results() for _ in range(4)], [large.results()] * 4)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("value", [math.nan, math.inf], ids=str)
@in_every_form
def test_a_call_on_nothing_but_nan_ends_and_leaves_nothing_behind(sample, value):
    expected = sample.results()
    sample.mapped(lambda x: torch.full_like(x, value)).results()
    assert_same(sample.results(), expected)


@pytest.mark.usefixtures("deterministic")
@in_every_form
def test_results_may_be_written_to_and_share_no_memory(sample):
    expected = {name: x.clone() for name, x in sample.results().items()}
    returned = (sample.tracked() if sample.is_differentiable else sample)()
    for x in returned if isinstance(returned, tuple) else (returned,):
        x.zero_()
    assert_same(sample.results(), expected)


@pytest.mark.usefixtures("deterministic")
@in_every_form
def test_the_default_dtype_and_device_change_nothing(sample, monkeypatch):
    expected = sample.results()
    monkeypatch.setattr(tables, "_cache", type(tables._cache)())  # so that the tables are built anew
    plans.forget()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            results = sample.results()
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same(results, expected)
