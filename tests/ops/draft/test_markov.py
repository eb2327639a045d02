"""`markov_logits`."""

import math

import pytest
import torch

from support.draft import assert_exact, markov
from support.routes import fast_routes, heavy, uncompiled_routes
from support.tensors import assert_same, far_apart, laid_out, noise
from tileway.measure.accuracy import relative_error

pytestmark = pytest.mark.usefixtures("route")


@uncompiled_routes
@pytest.mark.parametrize("vocabulary", [1, heavy(7), heavy(16), 129, heavy(1024), heavy(4099)])
@pytest.mark.parametrize("batch", [1, heavy(8), heavy(9), 17, heavy(64), heavy(65), heavy(96), 200])
def test_small_integers_are_exact_in_any_shape(batch, vocabulary):
    assert_exact(markov(batch, vocabulary))


@pytest.mark.gpu
@fast_routes
@pytest.mark.parametrize(("batch", "vocabulary"), [(2, 129_280), (64, 151_936)])
def test_vocabularies_in_use(batch, vocabulary):
    assert_exact(markov(batch, vocabulary, index=torch.int64))


@uncompiled_routes
def test_fp16_factors():
    assert_exact(markov().mapped(torch.Tensor.half))
    assert_exact(markov(17).mapped(torch.Tensor.half))


def test_base_is_added_last_and_once():
    sample = markov()
    sample.options["base"].mul_(2**26)  # any earlier, it would round each partial sum
    assert_exact(sample)


def test_the_sum_is_kept_in_fp32():
    sample = markov().mapped(lambda x: noise(*x.shape))
    assert relative_error(sample(), sample.truth()) <= 32 * torch.finfo(torch.float32).eps


@pytest.mark.parametrize("layout", ["fused", "cropped", "strided_dim"])
def test_out_may_be_base(layout):
    sample = markov()
    expected, base = sample(), laid_out(sample.options["base"], layout)
    assert sample(base=base, out=base) is base
    assert_same(base, expected)


@pytest.mark.gpu
@fast_routes
def test_out_may_be_base_where_many_blocks_share_the_work():
    sample = markov(96, 20_001)
    expected = sample.truth().float()
    assert_same(sample(out=sample.options["base"]), expected)


def test_a_banned_token_stays_banned_and_other_embeddings_may_hold_nan():
    sample = markov()
    embed, prev = sample.inputs["embed"], sample.options["prev"].clamp_(min=1)
    sample.options["base"][1, 5] = -math.inf
    stale = torch.full_like(embed, math.nan)
    stale[prev] = embed[prev]
    assert_same(sample(embed=stale), sample.truth().float())


@pytest.mark.gpu
def test_a_token_out_of_range_turns_its_row_into_nan():
    sample = markov(index=torch.int64)
    expected = sample()
    expected[1] = math.nan
    for value in (-1, 50, 2**31 - 1, 2**32):
        sample.options["prev"][1] = value
        assert_same(sample(), expected)


@pytest.mark.parametrize("value", [-1, 50])
def test_where_tokens_are_checked_one_out_of_range_raises(value, monkeypatch):
    sample = markov()
    sample()
    monkeypatch.setenv("TILEWAY_CHECK", "1")
    sample.options["prev"][1] = value
    with pytest.raises(ValueError, match=f"prev.*got {value}"):
        sample()


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@fast_routes
def test_offsets_beyond_2_31():
    sample = markov()
    sample.options["prev"][0] = 49
    expected = sample()
    for name, x in (sample.inputs | {"base": sample.options["base"], "out": torch.zeros_like(expected)}).items():
        assert_same(sample(**{name: far_apart(x, 0)}), expected)
