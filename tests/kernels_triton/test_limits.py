"""Inputs that cross the kernels' own thresholds, which the family's tests know nothing about."""

import math
from functools import partial

import pytest
import torch

import tileway
from support.attention import behind, dense
from tileway.kernels_triton.block_sparse import token_list
from tileway.kernels_triton.tiles import topk
from tileway.measure.accuracy import against_plain, assert_accurate
from tileway.measure.families.vsa import oracle
from tileway.ops.block_sparse import masks
from tileway.ops.block_sparse import triton as engine
from tileway.ops.block_sparse.interface import Backward, Forward, Mask, Settings
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.vsa import reference
from tileway.ops.vsa import triton as route
from tileway.ops.vsa.interface import Top

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def _seeded_on_triton():
    torch.manual_seed(0)
    with tileway.use_route("triton"):
        yield


def noise(tokens):
    return torch.randn(1, tokens, 1, 64).to(DEVICE, torch.bfloat16)


def assert_attends(mask, gain=1, **options):
    ours, truth = (
        partial(function, mask=mask[None, None].to(DEVICE), return_lse=True, **options)
        for function in (tileway.block_sparse_attention, oracle.block_sparse_attention)
    )
    queries, keys = (64 * blocks for blocks in mask.shape)
    assert_accurate(against_plain(ours, truth, {"q": gain * noise(queries), "k": gain * noise(keys), "v": noise(keys)}))


def test_a_key_mask_that_takes_several_rounds():
    """The second sample has no visible key in its first round. The first has some on either side of each boundary."""
    per_round = token_list.ROUND.value * 64
    key_mask = torch.rand(2, per_round + token_list.SIFTED.value + 70) < 0.01
    key_mask[0, per_round - 40 : per_round + 40], key_mask[1, :per_round] = True, False
    key_mask[:, -80:] = True
    behind(key_mask.to(DEVICE), dense(20, key_mask.shape[1], heads=(1, 1))).assert_accurate()


@pytest.mark.slow
def test_keys_that_take_several_scans_and_rounds():
    blocks = token_list.SCANNED.value + 40
    mask = torch.stack([torch.ones(blocks, dtype=torch.bool), torch.arange(blocks) % 50 == 49])
    assert_attends(mask, kv_sizes=torch.randint(4, (blocks,)).to(DEVICE))


@pytest.mark.slow
def test_queries_that_take_several_rounds():
    assert_attends(torch.ones(token_list.ROUND.value + 3, 1, dtype=torch.bool))


@pytest.mark.parametrize(("scale", "gain"), [(0.0, 1), (-0.125, 1), (-0.125, 32), (0.125, 32)])
def test_the_maximum_suits_any_scale(scale, gain):
    assert_attends(torch.ones(2, 3, dtype=torch.bool), gain, scale=scale, kv_sizes=torch.tensor([64, 9, 60]).to(DEVICE))


@pytest.mark.parametrize("size", [-1, 65, 2**31 - 1, -(2**31)])
def test_a_size_out_of_range_spoils_the_rows_that_it_feeds(size):
    qkv, tiling = [noise(128) for _ in range(3)], Tiling.blocks(128, 64)
    sizes = torch.tensor([size, 64], dtype=torch.int32, device=DEVICE)
    mask = Mask(masks.pack(torch.eye(2, dtype=torch.bool, device=DEVICE)[None, None]), sizes)
    result = engine.forward(Forward(*qkv, mask), Settings(tiling, tiling, 0.125))
    gradients = engine.backward(Backward(noise(128), *qkv, *result[:2], mask), Settings(tiling, tiling, 0.125))
    for x in (result.out, result.lse, *gradients, route.mean((qkv, sizes), tiling)[0]):
        spoiled, sound = x.chunk(2, dim=1)
        assert spoiled.isnan().all()
        assert sound.isfinite().all()


@pytest.mark.parametrize("k", [1, 700, 3000, 5000])
def test_a_row_longer_than_the_registers_hold(k):
    scores = torch.randn(3, 8 * topk.PILES.value + 77)
    scores[1] = scores[1].round()
    scores[2, ::2] = math.nan
    assert torch.equal(tileway.topk_mask(scores.to(DEVICE), k).cpu(), oracle.topk_mask(scores, k))


@pytest.mark.parametrize("always", [0, 31, topk.CHUNK.value + 5])
def test_the_choice_follows_any_number_of_prefix_tiles(always):
    means = torch.stack([noise(always + 300).round() for _ in range(2)])  # whole scores, the same on every route
    ours, truth = torch.zeros(2, 1, 1, 3, masks.words(always + 300), dtype=torch.int32, device=DEVICE)
    route.choose((means, ours), Top(range(3), always, 40, 1.0))
    reference.choose((means, truth), Top(range(3), always, 40, 1.0))
    assert torch.equal(masks.unpack(ours, always + 300), masks.unpack(truth, always + 300))
