"""Which tiles `vsa` takes."""

import math

import pytest
import torch

import tileway
from support.routes import heavy
from support.tensors import assert_same, coins
from support.vsa import layer
from tileway.measure.families.vsa import oracle

pytestmark = pytest.mark.usefixtures("route", "deterministic")


def chosen(sample):
    return sample(return_mask=True)[1]


@pytest.mark.parametrize(
    ("grid", "prefix", "topk", "scale"),
    [
        ((1, 1, 18), (3,), 2, -0.5),
        heavy((5, 7, 9), (), 4, None),
        heavy((2, 22, 30), (3,) * 33, 17, None),
        heavy((1, 5, 600), (70, 1), 280, None),  # 302 tiles: their scores are made in several chunks
        pytest.param((1, 1, 5760), (), 73, None, marks=pytest.mark.gpu),  # as many tiles as at 720p
        pytest.param((1, 1, 13_000), (9,), 300, None, marks=pytest.mark.gpu),  # more than a warp's registers hold
    ],
    ids=str,
)
def test_a_video_tile_takes_the_prefix_and_its_best_video_tiles(grid, prefix, topk, scale):
    sample = layer(grid, batch=1, prefix=prefix, topk=topk, scale=scale, gate=0)
    mask, first = chosen(sample), sum(math.ceil(length / 64) for length in prefix)
    assert mask[:, :, :first].all()
    assert mask[..., :first].all()
    video = mask[:, :, first:, first:]
    assert (video.sum(-1) == topk).all()

    tiles = oracle.tile_of_token(grid, prefix=prefix).to(mask.device)
    q, k = (oracle.tile_means(sample.inputs[name].double(), tiles).bfloat16().double() for name in "qk")
    scores = torch.einsum("bihd,bjhd->bhij", q, k)[:, :, first:, first:] * (scale or 1)
    worst_taken, best_left = scores.where(video, math.inf).amin(-1), scores.where(~video, -math.inf).amax(-1)
    # A mean may round the other way after a sum in another order.
    assert (best_left - worst_taken <= torch.finfo(torch.bfloat16).eps * scores.abs().amax(-1)).all()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("choice", "count"),
    [
        ({"sparsity": 0}, 20),
        ({"sparsity": 0.5}, 10),
        ({"sparsity": 0.51}, 10),
        ({"sparsity": 0.95}, 2),  # in floats, (1 - 0.95) * 20 is just above 1
        ({"sparsity": 1}, 1),
        ({"topk": 19}, 19),
        ({"topk": 2**70}, 20),
    ],
    ids=str,
)
def test_how_many_tiles_are_taken(choice, count):
    assert (chosen(layer((1, 1, 80), prefix=2, gate=0, **choice))[:, :, 1:, 1:].sum(-1) == count).all()


@pytest.mark.parametrize("value", [0, heavy(math.nan)])
def test_equal_scores_go_to_the_first_tiles(value):
    sample = layer((1, 1, 16), batch=1, heads=1, gate=0)
    sample.inputs["q"].fill_(value)
    assert chosen(sample).tolist() == [[[[True, True, False, False]] * 4]]


@pytest.mark.heavy
def test_a_returned_mask_gives_the_same_bits_when_passed_back():
    sample = layer((5, 7, 9), prefix=70, topk=3)
    assert_same(sample.given(topk=None, mask=chosen(sample)).results(), sample.results())


def test_a_given_mask_is_returned_for_every_sample_and_head():
    mask = coins(1, 1, 3, 3)
    returned = chosen(layer(mask=mask))
    assert_same(returned, mask.expand(2, 2, 3, 3))
    assert returned.is_contiguous()


@pytest.mark.heavy
def test_the_layer_is_its_stages():
    grid, prefix = (5, 7, 9), 70
    sample, layout = layer(grid, prefix=prefix, topk=3), tileway.TileLayout(grid, prefix=prefix)
    mask = chosen(sample)

    def stages(q, k, v, gate, **_):
        q, k, v, gate, sizes = *map(layout.tile, (q, k, v, gate)), layout.sizes(q.device)
        q_mean, k_mean, v_mean = (tileway.block_mean(x, sizes=sizes).transpose(1, 2).float() for x in (q, k, v))
        coarse = ((q_mean @ k_mean.mT / 8).softmax(-1) @ v_mean).transpose(1, 2).to(q.dtype)
        sparse = tileway.block_sparse_attention(q, k, v, mask, kv_sizes=sizes)
        return layout.untile(tileway.combine(coarse, sparse, gate))

    sample.wrapped(lambda _: stages).assert_accurate()
