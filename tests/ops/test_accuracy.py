"""Attention stays accurate where the softmax is nearly or wholly one-hot, and on keys and values with a mean."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tileway
from support.operations import exact_attentions, function_of
from support.sample import Sample
from support.sanitizer import judged_on_cpu
from support.tensors import coins, noise
from support.vdn_window import window
from support.vsa import attention, layer
from tileway.measure.accuracy import against_plain, assert_accurate, relative_error


@pytest.mark.heavy
@pytest.mark.usefixtures("route")
@exact_attentions
@pytest.mark.parametrize("times", [1, 8, 32])
def test_large_queries_and_keys(sample, times):
    sample.given(**{name: times * sample.inputs[name] for name in "qk"}).assert_accurate()


@pytest.mark.usefixtures("route")
@exact_attentions
def test_fp16_values_near_3000_behind_keys_with_a_mean(draw):
    """A sum of a few dozen of them overflows fp16."""
    sample = replace(draw(batch=1, heads=1).mapped(torch.Tensor.half), is_differentiable=False)
    q, k, v = (sample.inputs[name] for name in "qkv")
    judged_on_cpu(sample.given(q=q / 8, k=k + 1, v=3000 + 50 * v)).assert_accurate()


def with_one_hot_key(sample, score):
    """Every query gives the first key about this score, and the others next to none."""
    q, k = (sample.inputs[name].clone() for name in "qk")
    size = (score * q.shape[-1] ** 0.5) ** 0.5
    q[..., 0], k[..., 0] = size * (1 + q[..., 0].abs() / 4), 0
    k[:, 0, :, 0] = size
    return sample.given(q=q, k=k)


def sdpa(q, k, v, **_):
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v))).transpose(1, 2)


DENSE = {
    "block_sparse_attention": lambda: attention(coins(1, 1, 2, 5, chance=1), batch=1, dim=128),
    "vsa": lambda: layer((3, 9, 10), batch=1, dim=128, gate=0.0, sparsity=0.0),
    "window_attention": lambda: window((2, 9, 10), 0, radius=9),
}


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("score", [1e4, 1e5, 1e10, 1e20])
@pytest.mark.parametrize("name", [*DENSE, "attention", "decode_attention"])
def test_a_key_with_a_huge_score_gives_its_value(name, score):
    sample = DENSE[name]() if name in DENSE else Sample(function_of(name), None, qkv(1, 700), {}, False)
    sample = with_one_hot_key(sample, score)
    out = sample()
    out = out[0] if isinstance(out, tuple) else out
    assert torch.equal(out, sample.inputs["v"][:, :1].expand_as(out))


def qkv(queries, keys):
    return {name: noise(1, tokens, 2, 128) for name, tokens in zip("qkv", (queries, keys, keys), strict=True)}


@pytest.mark.usefixtures("route")
@pytest.mark.operation("qat_attention")
def test_qat_stays_finite_and_one_hot_under_a_huge_scale():
    q, k, v = with_one_hot_key(Sample(None, None, qkv(130, 300), {}), 1e4).inputs.values()
    out = tileway.qat_attention(q, k, v, scale=1e5)
    with tileway.use_route("reference"):
        assert relative_error(out, tileway.qat_attention(q, k, v, scale=1e5)) < 1e-2


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("name", DENSE)
def test_one_hot_rows_give_queries_and_keys_next_to_no_gradient(name):
    """An output that is off by one rounding would leave a gradient of about 100 here, since k is large."""
    results = with_one_hot_key(DENSE[name](), 1e5).results()
    assert max(results["dq"].float().norm(), results["dk"].float().norm()) < 0.05


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("name", DENSE)
def test_keys_and_values_with_a_mean_err_no_more_than_twice_the_worse_peer(name):
    sample = DENSE[name]()
    sample = sample.given(k=sample.inputs["k"] + 1, v=sample.inputs["v"] + 1)
    ours, plain = (partial(function, **sample.options) for function in (sample.function, sample.plain))
    limits = {each.name: each.limit for each in against_plain(sdpa, sdpa, sample.inputs)}
    judged = against_plain(ours, plain, sample.inputs)
    assert_accurate(replace(each, limit=max(each.limit, limits.get(each.name, 0))) for each in judged)
