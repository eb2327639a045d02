import math

import pytest
import torch

from tileway.measure.accuracy import against_plain, against_truth, assert_accurate, relative_error


def product(a, b):
    return a @ b


@pytest.fixture
def inputs():
    generator = torch.Generator().manual_seed(0)
    return {name: torch.randn(32, 32, generator=generator).bfloat16() for name in "ab"}


@pytest.mark.parametrize(
    ("result", "truth", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([3.0, 4.0], [0.0, 0.0], 5.0),
        ([-math.inf, 3.0], [-math.inf, 2.0], 0.5),
        ([0.0, 2.0], [-math.inf, 2.0], math.inf),
        ([math.nan], [math.nan], math.inf),
        ([1.0], [1.0, 1.0], math.inf),
    ],
)
def test_relative_error(result, truth, error):
    assert relative_error(torch.tensor(result), torch.tensor(truth)) == pytest.approx(error)


def test_a_limit_of_zero_asks_for_equal_masks():
    mask = torch.tensor([True, False])
    assert against_truth("mask", mask, mask, 0).ok
    assert not against_truth("mask", ~mask, mask, 0).ok


def test_the_limit_is_twice_the_error_of_plain_pytorch(inputs):
    deviations = against_plain(product, product, inputs)
    assert [deviation.name for deviation in deviations] == ["out", "da", "db"]
    assert all(deviation.limit == 2 * deviation.error > 0 for deviation in deviations)


def test_a_wrong_gradient_behind_a_right_output_is_named(inputs):
    deviations = against_plain(lambda a, b: a @ b.detach(), product, inputs)
    assert [deviation.name for deviation in deviations if not deviation.ok] == ["db"]
    with pytest.raises(AssertionError, match=r"^db errs by 1\.00e\+00"):
        assert_accurate(deviations)


def test_without_backward_nothing_requires_grad(inputs):
    def inference(a, b):
        assert not a.requires_grad
        assert not torch.is_grad_enabled()
        return a @ b, a + 1

    assert [each.name for each in against_plain(inference, inference, inputs, backward=False)] == ["out", "out1"]


def test_an_overflow_in_plain_pytorch_excuses_nothing():
    large = torch.full((2, 2), 300.0, dtype=torch.float16)
    with pytest.raises(ValueError, match="no yardstick"):
        against_plain(product, product, {"a": large, "b": large})
