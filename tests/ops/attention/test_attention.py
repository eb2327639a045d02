"""`attention` is accurate at any two lengths, with grouped heads, and on the inputs that trouble other kernels."""

import math

import pytest
import torch

import tileway
from support.attention import dense, masked
from support.routes import heavy, only
from support.tensors import assert_same
from tileway.ops.block_sparse import reference

pytestmark = pytest.mark.usefixtures("route", "deterministic")

LENGTHS = (1, 15, 16, 17, 63, 64, 65, 200)
with_and_without_a_mask = pytest.mark.parametrize("make", [dense, heavy(masked)], ids=["dense", "masked"])


@pytest.mark.parametrize(("queries", "keys"), [(1, 200), (17, 64), (64, 1), (65, 63), (200, 15)])
def test_two_unrelated_lengths(queries, keys):
    dense(queries, keys, batch=1, heads=(2, 2)).assert_accurate()


@pytest.mark.heavy
@with_and_without_a_mask
@pytest.mark.parametrize("keys", LENGTHS)
def test_every_pair_of_lengths_around_a_block(make, keys):
    for queries in LENGTHS:
        make(queries, keys).assert_accurate()


@with_and_without_a_mask
@pytest.mark.parametrize("heads", [(10, 2), heavy((28, 4)), heavy((3, 1)), heavy((3, 3))], ids=str)
def test_grouped_heads(make, heads):
    make(20, 70, heads=heads).assert_accurate()


@pytest.mark.heavy
@with_and_without_a_mask
@pytest.mark.parametrize("dim", [72, 80, 96, 112, 128])
def test_head_sizes(make, dim):
    make(130, 200, dim=dim).assert_accurate()


@pytest.mark.parametrize("scale", [heavy(0.0), heavy(1.0), -0.2])
def test_any_scale(scale):
    masked(20, batch=1, scale=scale).assert_accurate()


@with_and_without_a_mask
@pytest.mark.parametrize("size", [16, heavy(1024)])
def test_padding_gets_no_weight_beside_65_keys_far_below_zero(make, size):
    sample = make(20, 65)
    q, k, _ = sample.inputs.values()
    q.zero_()  # The scores are then exact in plain PyTorch too, which keeps the yardstick tight.
    q[..., 0], k[..., 0] = size, -size
    sample.assert_accurate()


def test_fp16_values_near_3000():
    sample = masked(20, 400, batch=1, dtype=torch.float16)
    sample.given(q=sample.inputs["q"] / 8, v=3000 + 50 * sample.inputs["v"]).assert_accurate()


@pytest.mark.heavy
def test_keys_and_values_with_a_mean():
    sample = masked()
    sample.given(k=sample.inputs["k"] + 1, v=sample.inputs["v"] + 1).assert_accurate()


@pytest.mark.heavy
def test_blocks_of_zero_queries_keys_and_values():
    sample = dense(200, 200)
    for x in sample.inputs.values():
        x[:, 64:] = 0
    sample.assert_accurate()


@pytest.mark.heavy
@with_and_without_a_mask
@pytest.mark.parametrize("name", "qkv")
def test_nan_stays_in_its_sample_and_group_of_heads(make, name):
    sample = make()
    clean = sample()
    sample.inputs[name][1, :, 0] = math.nan
    out, spoiled = sample(), 1 if name == "q" else 2
    assert out[1, :, :spoiled].isnan().all()
    assert_same(*[(x[0], x[1, :, spoiled:]) for x in (out, clean)])


@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("has_mask", [False, True], ids=["dense", "masked"])
@pytest.mark.parametrize(
    "shape", [{"batch": 0}, {"queries": 0}, {"keys": 0}, {"heads": (0, 2)}, {"heads": (0, 0)}], ids=str
)
def test_with_nothing_to_attend_to_the_result_is_zeros_or_empty(shape, has_mask, precision):
    q, k, v = dense(**shape).inputs.values()
    key_mask = k.new_ones(k.shape[:2], dtype=torch.bool) if has_mask else None
    assert_same(tileway.attention(q, k, v, key_mask=key_mask, precision=precision), torch.zeros_like(q))


@only("reference")
def test_the_reference_gives_the_same_in_chunks(monkeypatch):
    monkeypatch.setattr(reference, "CHUNK", 1)
    masked(200, dim=8, dtype=torch.float32).assert_accurate()
