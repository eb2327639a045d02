"""Whichever argument is bad, the error names it. Each family's own tests hold the wording."""

from inspect import signature

import pytest
import torch

import tileway
from support.operations import SAMPLES
from support.routes import only
from support.tensors import assert_same
from tileway.routing import operations

SPOILERS = {
    "a list": (lambda x: [x], TypeError),
    "complex": (lambda x: torch.zeros_like(x, dtype=torch.complex64), TypeError),
    "sparse": (lambda x: x.to_sparse(), TypeError),
    "no axes": (lambda x: x.new_zeros(()), ValueError),
}


def assert_named(sample, name, value, error):
    with pytest.raises(error, match=rf"\b{name}\b"):
        sample(**{name: value})
    with pytest.raises(error, match=rf"\b{name}\b"):
        tileway.explain(sample.function, **sample.inputs | sample.options | {name: value})


def test_every_operation_has_a_sample():
    assert SAMPLES.keys() == operations().keys()


@pytest.mark.parametrize(("spoil", "error"), SPOILERS.values(), ids=SPOILERS)
def test_a_bad_tensor(sample, spoil, error):
    for name, x in sample.tensors.items():
        assert_named(sample, name, spoil(x), error)


def test_a_tensor_on_another_device_or_with_another_axis(sample):
    for name, x in list(sample.tensors.items())[1:]:
        with pytest.raises(ValueError, match="must be on"):
            sample(**{name: x.to("meta")})
        assert_named(sample, name, x[None], ValueError)


@pytest.mark.parametrize("value", ["no", object(), 1j, float("nan")], ids=["text", "object", "complex", "nan"])
def test_nonsense_in_any_parameter(sample, value):
    for name in signature(sample.function).parameters:
        assert_named(sample, name, value, (TypeError, ValueError))


@pytest.mark.heavy
@pytest.mark.usefixtures("route", "deterministic")
def test_indices_may_have_64_bits(sample):
    wide = {name: x.long() for name, x in sample.tensors.items() if x.dtype == torch.int32}
    assert_same(sample.given(**wide).results(), sample.results())


@only("reference")
@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_the_reference_takes_every_floating_point_type(sample, dtype):
    usual = sample.results()
    other = sample.mapped(lambda x: x.to(dtype) if x.dtype == torch.bfloat16 else x).results()
    expected = {name: dtype if x.dtype == torch.bfloat16 else x.dtype for name, x in usual.items()}
    if dtype == torch.float64:  # an fp32 result may widen too
        expected |= {name: dtype for name, x in other.items() if x.dtype == dtype and usual[name].is_floating_point()}
    assert {name: x.dtype for name, x in other.items()} == expected
