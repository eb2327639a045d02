"""`block_sparse_attention` against float64, and what it does with keys that are not there."""

import math

import pytest
import torch

from support.routes import heavy, only
from support.tensors import assert_same, coins, indices
from support.vsa import attention, rows_holding

pytestmark = pytest.mark.usefixtures("route", "deterministic")


@pytest.mark.parametrize("times", [1, heavy(8), heavy(32)])
def test_ragged_blocks_with_nan_in_their_padding(times):
    attention(rows_holding([4, 3], 4), sizes=[0, 1, 63, 64], batch=1, heads=1, times=times).assert_accurate()


@pytest.mark.heavy
@pytest.mark.parametrize("times", [1, 32])
@pytest.mark.parametrize(
    ("dtype", "dim", "block"),
    [(torch.bfloat16, 128, 64), (torch.float16, 64, 64), (torch.bfloat16, 64, 128), (torch.float16, 128, 256)],
    ids=str,
)
def test_types_head_sizes_and_blocks(dtype, dim, block, times):
    sizes = [block, 1, 0, block - 1, 17, block // 2 + 1]
    attention(sizes=sizes, dtype=dtype, dim=dim, block=block, times=times).assert_accurate()


@only("reference")
def test_what_only_the_reference_takes():
    attention(sizes=[64, 0, 5], dtype=torch.float32, dim=24).assert_accurate()


@pytest.mark.heavy
@pytest.mark.parametrize("rows", [(2, 3), (1, 3), (2, 1), (1, 1)], ids=str)
def test_masks_broadcast(rows):
    attention(coins(*rows, 5, 3), heads=3).assert_accurate()


def test_masks_and_sizes_of_any_strides_and_index_type():
    sample = attention(coins(2, 1, 5, 3).mT.expand(2, 2, 3, 5), sizes=[3, 64, 0, 40, 63])
    sample.given(kv_sizes=sample.options["kv_sizes"].long().repeat_interleave(2)[::2]).assert_accurate()


@pytest.mark.parametrize("scale", [heavy(1.0), heavy(-0.2), 0])
def test_scales(scale):
    attention(sizes=[33, 64], batch=1, heads=1, scale=scale).assert_accurate()


def test_rows_of_unequal_counts():
    attention(rows_holding([1, 7, 0, 9], 9), batch=1, heads=1).assert_accurate()


@pytest.mark.heavy
@pytest.mark.parametrize("tiles", [31, 32, 33, 65])
def test_rows_that_end_near_a_word_of_the_mask(tiles):
    attention(rows_holding([tiles, 1, tiles - 1], tiles), batch=1, heads=1).assert_accurate()


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_rows_and_columns_of_more_than_256_blocks(transposed):
    mask = rows_holding([1100, 257, 600], 1100)
    attention(mask.mT if transposed else mask, batch=1, heads=1).assert_accurate()


def test_a_query_that_sees_no_key():
    # Row 0 selects nothing, and row 1 only a block with no keys.
    mask = indices([[[[0, 0], [1, 0], [1, 1]]]]).bool()
    results = attention(mask, sizes=[0, 64], batch=1, heads=1).results()
    assert not results["out"][:, :128].any()
    assert not results["dq"][:, :128].any()
    assert results["out1"][:, :128].isneginf().all()
    assert not results["dk"][:, :64].any()
    assert not results["dv"][:, :64].any()
    assert results["out1"][:, 128:].isfinite().all()


def test_no_keys_at_all():
    results = attention(coins(1, 1, 2, 0)).results()
    assert not results["out"].any()
    assert not results["dq"].any()
    assert results["out1"].isneginf().all()


def test_padding_gets_no_weight_when_every_score_is_far_below_zero():
    sample = attention(rows_holding([2], 2), sizes=[64, 1], batch=1, heads=1)
    q, k, _ = sample.inputs.values()
    q[..., 0], k[..., 0] = 32, -32
    assert sample()[1].max() < -100
    sample.assert_accurate()


@pytest.mark.parametrize("block", [64, heavy(128)])
def test_blocks_that_no_query_selects_may_hold_nan(block):
    mask = indices([[[[1, 0, 1], [0, 0, 1]], [[0, 1, 0], [0, 1, 1]]]]).bool()
    sample = attention(mask, block=block, batch=1)
    clean = sample.results()
    for x in (sample.inputs["k"], sample.inputs["v"]):
        x[:, block : 2 * block, 0] = x[:, :block, 1] = math.nan
    assert_same(sample.results(), clean)


@pytest.mark.heavy
def test_nan_left_on_the_chip_by_the_launch_before():
    sample = attention(rows_holding([1, 2, 0, 3], 3), sizes=[1, 17, 64])
    # Enough blocks to reach the shared memory of every multiprocessor.
    poison = attention(rows_holding([4] * 4, 4), sizes=[64] * 4, batch=4, heads=32)
    poison.mapped(lambda x: x.fill_(math.nan)).results()
    sample.assert_accurate()


def test_lse_is_fp32_and_carries_no_gradient():
    out, lse = attention(rows_holding([1], 1), batch=1).tracked()()
    assert (lse.dtype, lse.shape, lse.requires_grad, out.requires_grad) == (torch.float32, (1, 64, 2), False, True)
