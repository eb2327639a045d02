import pytest
import torch

from support.routes import heavy, only
from support.tensors import assert_same
from support.vsa import mean

pytestmark = [pytest.mark.usefixtures("route", "deterministic"), pytest.mark.operation("block_mean")]


@pytest.mark.parametrize(
    ("dtype", "dim", "block"),
    [
        (torch.bfloat16, 64, 64),
        heavy(torch.float16, 128, 128),
        heavy(torch.bfloat16, 128, 256),
        (torch.float16, 8, 3),
        (torch.bfloat16, 264, 100),
    ],
    ids=str,
)
def test_ragged_blocks_with_nan_in_their_padding(dtype, dim, block):
    mean([0, 1, block - 1, block], dtype=dtype, dim=dim, block=block, batch=1, heads=3).assert_accurate()


@pytest.mark.parametrize("block", [1, 64])
def test_full_blocks(block):
    mean(block=block).assert_accurate()


@only("reference")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_what_only_the_reference_takes(dtype):
    mean([64, 0, 5], dtype=dtype, dim=5).assert_accurate()


def test_an_empty_block_gives_zeros_and_padding_gets_no_gradient():
    results = mean([0, 2], batch=1).results(torch.ones_like)
    assert not results["out"][:, 0].any()
    expected = torch.zeros_like(results["dx"])
    expected[:, 64:66] = 0.5
    assert_same(results["dx"], expected)


def test_the_sum_is_fp32():
    sample = mean(dtype=torch.float16, batch=1).mapped(lambda x: x.fill_(60_000))
    assert (sample() == 60_000).all()


def test_int64_sizes():
    sample = mean([5, 64, 0], batch=1)
    assert_same(sample(sizes=sample.options["sizes"].long()), sample())
