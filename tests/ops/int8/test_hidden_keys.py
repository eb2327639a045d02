"""Keys that no query sees leave no trace in an 8-bit result, not even through a mean or a scale."""

import math

import pytest
import torch

from support import attention, vsa
from support.int8 import assert_near, assert_within, quantized
from support.routes import DEVICE, only
from support.tensors import assert_same, coins, indices
from tileway.measure.accuracy import INT8_ON_HARD_INPUTS, INT8_ON_NOISE

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("route"), only("cubin"), pytest.mark.operation("attention")]


def behind_a_key_mask(dim):
    key_mask = coins(2, 333, chance=0.7)
    key_mask[0, :128] = key_mask[1, 77:] = False
    return attention.dense(200, 333, dim=dim, key_mask=key_mask), ~key_mask[:, :, None]


def past_the_sizes(dim):
    sizes = indices([0, 64, 1, 63, 17])
    sample = vsa.attention(vsa.rows_holding([5, 3, 4], 5), dim=dim).given(kv_sizes=sizes)
    return sample, (torch.arange(64, device=DEVICE) >= sizes[:, None]).view(1, -1, 1)


def in_blocks_that_no_query_selects(dim):
    """The first block is unused in one head alone."""
    mask = coins(2, 2, 3, 7) & coins(2, 2, 1, 7, chance=0.7)
    mask[..., 0], mask[..., 3] = True, True
    mask[1, 0, :, 0] = False
    return vsa.attention(mask, dim=dim), ~mask.any(2).repeat_interleave(64, 2).mT


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("hide", [behind_a_key_mask, past_the_sizes, in_blocks_that_no_query_selects])
def test_what_they_hold_changes_no_bit(hide, dim):
    sample, hidden = hide(dim)
    sample = quantized(sample)
    assert_within(sample)
    clean = sample()
    for stale in (math.nan, 1e30, -math.inf, 0):
        assert_same(sample(**{name: sample.inputs[name].masked_fill(hidden[..., None], stale) for name in "kv"}), clean)


def test_the_mean_of_k_is_found_among_few_visible_keys():
    positions = torch.arange(9000, device=DEVICE)[None]
    dense = attention.behind((positions >= 4201) & (positions < 4278), attention.dense(200, 9000, batch=1))
    sparse = vsa.attention((positions[:, :140] == 67).expand(1, 1, 3, 140), batch=1)
    for sample in (dense, sparse):
        sample.inputs["k"][..., :4] += 30
        assert_within(quantized(sample), INT8_ON_HARD_INPUTS)


def test_a_sample_without_keys_gives_zeros():
    key_mask = indices([[False] * 150, [True] * 150], torch.bool)
    sample = quantized(attention.behind(key_mask, attention.dense()))
    assert not sample()[0].any()
    assert_within(sample)


@pytest.mark.parametrize("size", [-1, 65, 2**31 - 1])
def test_a_size_out_of_range_turns_only_the_rows_that_it_feeds_into_nan(size):
    sample = quantized(vsa.attention(indices([[[[1, 1, 0], [1, 0, 1], [0, 0, 1]]]]).bool(), sizes=[40, 64, 64]))
    out, _ = sample(kv_sizes=indices([40, 64, size]))
    assert out[:, 64:].isnan().all()
    assert_near(out[:, :64], sample.truth()[0][:, :64], INT8_ON_NOISE)
