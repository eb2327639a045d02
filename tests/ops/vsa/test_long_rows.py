"""Rows and columns of the mask that are longer than the kernels take in at once."""

import pytest
import torch

from support.memory import peak_bytes
from support.routes import fast_routes
from support.tensors import coins, indices
from support.vsa import attention, layer, rows_holding

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("route", "much_memory"), fast_routes]


# On Hopper a lane reads 128 pieces at a time, and a window holds 16,384.
@pytest.mark.parametrize("tiles", [4096, 4097, 16_384, 16_385])
@pytest.mark.parametrize("is_column", [False, True], ids=["row", "column"])
def test_few_and_all_of_many_tiles(tiles, is_column):
    mask = rows_holding([144, tiles], tiles)
    mask[..., -1] = True
    attention(mask.mT if is_column else mask, batch=1, heads=1).assert_accurate()


# A portable kernel lists 1024 quarters at a time, which are 256 whole tiles.
@pytest.mark.parametrize("is_column", [False, True], ids=["row", "column"])
def test_rows_that_end_at_and_just_past_a_full_list(is_column):
    mask = rows_holding([255, 256, 257, 511, 512, 513], 513)
    attention(mask.mT if is_column else mask, batch=1, heads=1, dim=128).assert_accurate()


def test_ragged_blocks_all_along_a_long_row():
    sizes = torch.randint(0, 80, (7000,)).clamp(max=64).tolist()  # each is listed as five pieces
    attention(coins(1, 1, 3, len(sizes), chance=0.05), sizes=sizes, batch=1, heads=1).assert_accurate()


def test_a_million_tokens_hold_little_more_than_their_output():
    sample = attention(coins(1, 1, 4096, 4096, chance=0.002), block=256, batch=1, heads=1)
    sample = sample.given(kv_sizes=indices([200] * 4096))
    assert peak_bytes(sample) <= 1.25 * sample.inputs["q"].nbytes


def test_the_scores_of_a_long_video_do_not_set_the_peak():
    sample = layer((210, 45, 80), batch=1, heads=1, dim=128, topk=8)
    assert peak_bytes(sample) <= 1.6 * sample.inputs["q"].nbytes
