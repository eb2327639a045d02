"""`nvfp4_fake_quantize` gives the same bits on every route."""

import math

import pytest
import torch

import tileway
from support.qat import quantization
from support.routes import DEVICE, only
from support.tensors import assert_same, noise
from tileway.measure.families.qat import oracle
from tileway.measure.families.qat.smoke import bits

pytestmark = [pytest.mark.usefixtures("route"), pytest.mark.operation("nvfp4_fake_quantize")]

halves = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def assert_rounds(x, expected=None):
    expected = oracle.nvfp4_fake_quantize(x.cpu()) if expected is None else expected
    result = tileway.nvfp4_fake_quantize(x.to(DEVICE))
    assert (result.dtype, result.is_contiguous()) == (x.dtype, True)
    assert_same(bits(result).cpu(), bits(expected))


GROUPS = {
    "ties_go_to_even": ([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], [6, 0, 1, 1, 2, 2, 4, 4]),
    "the_scale_ties_down": ([6 * 1.0625, 1], [6, 1]),
    "the_scale_ties_up": ([6 * 1.1875, 1], [7.5, 1.25]),
    "a_zero_keeps_its_sign": ([-6, -0.125, -0.0, 0.0, 0.125], [-6, -0.0, -0.0, 0.0, 0.0]),
    "a_scale_of_zero": ([6 / 1024, -3 / 1024, -0.0], [0.0, -0.0, -0.0]),
    "the_least_scale": ([7 / 1024, 1 / 1024], [8 / 1024, 1 / 1024]),
    "large_values_saturate": ([60000, -4096, 448, 100], [2688, -2688, 448, 0]),
    "infinities_saturate": ([math.inf, -math.inf, 896, -1], [2688, -2688, 896, -0.0]),
    "nan_fills_its_group_alone": ([math.nan, math.inf, *[1] * 14, 3], [*[math.nan] * 16, 3]),
}


@halves
@pytest.mark.parametrize("name", GROUPS)
def test_known_groups(name, dtype):
    x, expected = (torch.tensor(values, dtype=dtype) for values in GROUPS[name])
    assert_rounds(x, expected)
    assert_same(bits(oracle.nvfp4_fake_quantize(x)), bits(expected))


@halves
def test_every_value_as_the_largest_of_a_group(dtype):
    peaks = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    assert_rounds(torch.cat([peaks, (peaks * (2 * torch.rand(len(peaks), 15) - 1)).to(dtype)], dim=1))


@halves
def test_every_tie_at_every_scale(dtype):
    """Here a reciprocal that is off by one bit changes the result."""
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    assert_rounds((torch.tensor(oracle.E4M3)[:, None] * torch.cat([ties, -ties])).to(dtype))


@pytest.mark.parametrize("shape", [(1,), (4099,), (3, 15), (5, 3, 17), (2, 3, 2, 5, 48), (4, 0), (0, 16)], ids=str)
def test_any_shape(shape):
    x = noise(*shape)
    assert_rounds(x, None if x.numel() else x.cpu())


def test_leading_axes_that_cannot_be_merged(route):
    x = noise(2, 3, 2, 5, 32).transpose(0, 1)
    assert_rounds(x)
    notes = tileway.explain(tileway.nvfp4_fake_quantize, x).notes
    assert ["copied" in note for note in notes] == ([] if route == "reference" else [True])


@only("reference")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_wide_types_round_in_fp32_and_to_values_that_bf16_holds(dtype):
    x = noise(50, 40, dtype=dtype)
    assert_rounds(x, oracle.nvfp4_fake_quantize(x.float().cpu()).bfloat16())


def test_the_gradient_is_the_identity_also_where_it_saturates():
    results = quantization(7, 40).mapped(lambda x: 2000 * x).results()
    assert_same(results["dx"], results["out"].cos())


@pytest.mark.parametrize("columns", [32, 20])
def test_the_result_may_be_written_to(columns):
    x = noise(3, columns).requires_grad_()
    tileway.nvfp4_fake_quantize(x).mul_(2).sum().backward()
    assert_same(x.grad, torch.full_like(x, 2))
