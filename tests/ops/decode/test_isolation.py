"""What one sequence holds, or gets wrong, does not reach the others."""

import math

import pytest
import torch

from support.decode import assert_near, assert_right, attention
from support.routes import fast_routes, heavy, only, uncompiled_routes
from support.tensors import assert_same, far_apart

pytestmark = pytest.mark.usefixtures("route")


def ragged(keys=80, **options):
    return attention(keys, [keys, keys - 20, 33], starts=[0, 3, 1], tokens=2, page=16, **options)


def assert_only_these_are_nan(results, clean, rows):
    for x in clean:
        x[rows] = math.nan
    assert_same(results, clean)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [80, 1024])
@pytest.mark.parametrize("name", ["lengths", "starts"])
def test_a_length_or_start_out_of_range_turns_its_sequence_into_nan(name, keys):
    sample = ragged(keys)
    for value in (-1, keys + 1, 2**31 - 1, -(2**31)):
        wrong = sample.options[name].clone()
        wrong[1] = value
        assert_only_these_are_nan(sample(**{name: wrong}), sample(), 1)


@pytest.mark.gpu
@pytest.mark.parametrize("keys", [80, 1024])
def test_a_page_out_of_range_turns_the_queries_that_see_it_into_nan(keys):
    sample = ragged(keys)
    for value in (-1, len(sample.inputs["k"]), 2**31 - 1):
        for entry, rows in (((1, 1), 1), ((2, 2), (2, 1))):  # only the second token sees key 32
            wrong = sample.options["page_table"].clone()
            wrong[entry] = value
            assert_only_these_are_nan(sample(page_table=wrong), sample(), rows)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["lengths", "starts", "page_table"])
def test_a_64_bit_index_does_not_wrap_into_range(name):
    sample = ragged(index=torch.int64)
    wrong = sample.options[name].clone()
    wrong[1] += 2**32
    assert_only_these_are_nan(sample(**{name: wrong}), sample(), 1)


@pytest.mark.parametrize(
    ("name", "value"),
    [("lengths", -1), ("lengths", 81), ("starts", -1), ("starts", 81), ("page_table", -1), ("page_table", 16)],
)
def test_where_indices_are_checked_one_out_of_range_raises(name, value, monkeypatch):
    sample = ragged()
    expected = sample()
    monkeypatch.setenv("TILEWAY_CHECK", "1")
    assert_same(sample(), expected)  # entries that are never read may hold anything
    sample.options[name][1] = value
    with pytest.raises(ValueError, match=f"{name}.*got {value}"):
        sample()


@pytest.mark.parametrize("keys", [70, heavy(1000)])
def test_nan_stays_in_its_sequence_and_head_and_leaves_nothing_behind(keys):
    sample = attention(keys, [keys, keys - 9])
    clean, spoilt = sample(), sample.mapped(torch.clone)
    spoilt.inputs["k"][1, 2, 0], spoilt.inputs["v"][1, 7, 0], spoilt.inputs["q"][0, 0, 3] = math.nan, math.inf, math.nan
    results = spoilt()
    assert not results[0][1, :, :2].isfinite().any()
    for x, expected in zip(results, clean, strict=True):
        assert_same((x[0, :, :3], x[1, :, 2:]), (expected[0, :, :3], expected[1, :, 2:]))
    sample.mapped(lambda x: torch.full_like(x, math.nan))()  # fills shared memory and the scratch
    assert_same(sample(), clean)


@uncompiled_routes
@pytest.mark.parametrize("stale", [math.inf, 3e38])
def test_stale_infinities_do_no_harm_either(stale):
    assert_right(attention(72, [70, 9], starts=[5, 2], stale=stale, transposed=True))


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("keys", [600, pytest.param(5000, marks=pytest.mark.gpu)])
def test_when_deterministic_a_result_does_not_depend_on_the_batch(keys):
    lengths = [keys, 300, 1, *torch.randint(keys, (keys // 200,)).tolist()]
    sample = attention(keys, lengths, page=8)
    together = sample()
    for row, length in enumerate(lengths[:4]):
        alone = {name: sample.tensors[name][row : row + 1].clone() for name in ("q", "lengths", "page_table")}
        expected = tuple(x[row : row + 1] for x in together)
        assert_same(sample(**alone), expected)
        # A server's table is as wide as the batch's longest sequence.
        assert_same(sample(**alone | {"page_table": alone["page_table"][:, : length // 8 + 1]}), expected)


@pytest.mark.gpu
@fast_routes
@pytest.mark.usefixtures("deterministic")
def test_when_deterministic_a_short_windowed_draft_does_not_depend_on_the_batch_either():
    sample = attention(240, [240] * 32, tokens=16, heads=(8, 8), window=200)
    alone = {name: x[:1] for name, x in sample.tensors.items()}
    assert_same(sample(**alone), tuple(x[:1] for x in sample()))


@pytest.mark.gpu
@fast_routes
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_more_sequences_and_heads_than_counters(is_deterministic, request):
    if is_deterministic:
        request.getfixturevalue("deterministic")
    sample = attention(600, [600, 300, 7])
    rows = torch.arange(600, device=sample.inputs["q"].device) % 3
    many = sample.given(**{name: x[rows] for name, x in sample.tensors.items()})
    assert_near(many(), [x[rows] for x in sample.truth()])


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@fast_routes
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "seq", "heads"])
def test_offsets_beyond_2_31(axis):
    sample = attention(300, batch=3, tokens=3, heads=(3, 3))
    expected = sample.truth()
    for name, x in (sample.inputs | {"out": sample()[0].zero_()}).items():
        assert_near(sample(**{name: far_apart(x, axis)}), expected)


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@only("cubin")
def test_pages_and_transposed_channels_beyond_2_31():
    sample = attention(80, page=16, transposed=True)
    k, v = sample.inputs["k"], sample.inputs["v"]
    assert_near(sample(k=far_apart(k, 0)), sample.truth())
    assert_near(sample(v=far_apart(v.permute(0, 2, 3, 1), 2).permute(0, 3, 1, 2)), sample.truth())
