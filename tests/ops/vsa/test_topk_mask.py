from math import inf, nan

import pytest
import torch

import tileway
from support.routes import DEVICE, heavy, only
from support.tensors import assert_same, noise
from tileway.measure.families.vsa import oracle

pytestmark = [pytest.mark.usefixtures("route", "deterministic"), pytest.mark.operation("topk_mask")]

DTYPES = [torch.float32, torch.bfloat16, heavy(torch.float16)]


def taken(scores, k, dtype):
    return tileway.topk_mask(torch.tensor(scores, dtype=dtype, device=DEVICE), k).nonzero().flatten().tolist()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("scores", "k", "expected"),
    [
        ([1, 2, 2, 2, 3], 3, [1, 2, 4]),
        ([-0.0, 0.0, -0.0, 0.0], 2, [0, 1]),
        ([nan, -inf, -nan, -1, inf], 3, [1, 3, 4]),
        ([nan, -inf, -nan, nan, inf], 3, [0, 1, 4]),
        ([-nan, nan, nan], 2, [0, 1]),
        ([-inf, -inf, -inf], 1, [0]),
        ([-3, -1, -2], 2, [1, 2]),
        ([nan, 1], 5, [0, 1]),
        ([2, 1], 0, []),
    ],
    ids=str,
)
def test_ties_go_to_the_lower_index_and_nan_ranks_last(scores, k, expected, dtype):
    assert taken(scores, k, dtype) == expected


def test_neighbouring_floats_are_told_apart():
    assert taken([1, 1 + 2**-23, 1, 0], 1, torch.float32) == [1]
    assert taken([0, -1e-45, 1e-45], 1, torch.float32) == [2]


@pytest.mark.parametrize("columns", [1, 33, heavy(256), heavy(1440), heavy(3073), heavy(32_769), heavy(70_001)])
@pytest.mark.parametrize("dtype", [torch.float32, heavy(torch.bfloat16)], ids=str)
def test_rows_of_any_length(columns, dtype):
    scores = noise(5, columns, dtype=dtype)
    scores[1], scores[2, ::2], scores[3, 3:], scores[4] = scores[1].round(), nan, -inf, 7
    for k in {1, 144, columns // 5 + 1, max(columns - 1, 1)}:
        assert_same(tileway.topk_mask(scores, k).cpu(), oracle.topk_mask(scores.cpu(), k))


@pytest.mark.parametrize("columns", [700, heavy(5000)])
def test_scores_that_are_not_bell_shaped(columns):
    """The cubin guesses its threshold as if they were."""
    scores = noise(4, columns, dtype=torch.float32)
    scores[0], scores[1], scores[2] = (20 * scores[0]).exp(), 3e38 * scores[1].tanh(), 1e-41 * scores[2]
    scores[3, ::2] += 1e6
    for k in (1, 144, columns // 2, columns - 1):
        assert_same(tileway.topk_mask(scores, k).cpu(), oracle.topk_mask(scores.cpu(), k))


def test_best_scores_a_power_of_two_apart():
    """They fall to one lane, and on Triton to one pile, which holds only four."""
    scores = noise(2, 4600, dtype=torch.float32)
    scores[0, 7::512] += 100
    scores[1, 7::512] = 100
    for k in (4, 5, 8, 12):
        assert_same(tileway.topk_mask(scores, k).cpu(), oracle.topk_mask(scores.cpu(), k))


@pytest.mark.parametrize("shape", [(0,), (3, 0), (0, 4), (2, 1, 1, 2, 6)], ids=str)
def test_any_number_of_axes(shape):
    scores = noise(*shape, dtype=torch.float32).requires_grad_()
    assert_same(tileway.topk_mask(scores, 2), oracle.topk_mask(scores, 2))


@only("reference")
@pytest.mark.parametrize(
    ("scores", "dtype"),
    [([1, 1 + 2**-52, 0], torch.float64), ([-(2**31), 5, 5], torch.int32), ([2**62, 2**62 + 1, -(2**63)], torch.int64)],
    ids=str,
)
def test_what_only_the_reference_takes(scores, dtype):
    assert taken(scores, 1, dtype) == [1]
