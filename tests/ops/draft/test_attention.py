"""`draft_attention` against its recurrence in float64."""

import math
import random

import pytest
import torch

from support.draft import DIM, WINDOW, assert_follows, assert_right, attention
from support.routes import HAS_GPU, fast_routes, heavy, uncompiled_routes
from support.tensors import assert_same, far_apart, indices
from tileway.measure.families.draft import oracle

pytestmark = pytest.mark.usefixtures("route")

LASTS = [1, 62, 63, 64, 126, 127, 128, 255, 900_000]


@pytest.mark.parametrize("last", [-1, 0, *LASTS])
def test_each_length_of_history(last):
    assert_right(attention([last] * 2))


def test_short_and_wrapped_windows_in_one_batch():
    assert_right(attention([*LASTS, -1], tokens=7, heads=8, holes=0.2, index=torch.int64))


@uncompiled_routes
@pytest.mark.parametrize("heads", [8, heavy(12), heavy(24), 33, heavy(64)])
@pytest.mark.parametrize("tokens", [heavy(1), heavy(2), heavy(3), heavy(4), heavy(5), heavy(6), heavy(7), 8])
def test_any_number_of_tokens_and_heads(tokens, heads):
    assert_right(attention([60, 127, 1000] * math.ceil(50 / tokens / heads), tokens=tokens, heads=heads))


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 64, 96])
def test_the_largest_calls(batch):
    assert_right(attention(torch.randint(-1, 400, (batch,)).tolist(), tokens=7, heads=64))


@uncompiled_routes
@pytest.mark.parametrize("seed", [1, *map(heavy, range(2, 30 if HAS_GPU else 8))])
def test_a_random_call(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    tokens, heads = draw.randint(1, 8), draw.randint(8, 64)
    lasts = [draw.randint(-1, draw.choice([130, 5_000_000])) for _ in range(2 + 150 // (tokens * heads))]
    los = [last - draw.randint(-1, 200) for last in lasts]
    options = {"holes": draw.choice([0, 0.1, 0.9]), "index": draw.choice([torch.int32, torch.int64])}
    assert_right(attention(lasts, los=los, tokens=tokens, heads=heads, scale=draw.uniform(-0.06, 0.06), **options))


def test_whole_groups_are_hidden():
    # The first group, the second, both, and all but an entry of each.
    assert_right(attention([127, 191, 255, 128 + 64], los=[64, 128, 256, 128 + 63]))


def test_an_empty_entry_is_hidden_even_if_lo_is_negative():
    assert_right(attention([40, 200], los=[-5, -1], holes=0.5))


def test_entries_past_the_history_are_not_in_the_list():
    sample = attention([9, 70], stale=1)
    expected = sample()
    positions = sample.options["positions"]
    assert_same(sample(positions=positions.masked_fill(positions < 0, 3)), expected)


def test_requests_may_share_a_slot():
    sample = attention([100, 100], los=[0, 50])
    assert_right(sample.given(slots=sample.options["slots"][[0, 0]]))


def test_the_ring_may_be_one_layer_of_a_pool():
    sample = attention()
    pool = sample.inputs["ring"].new_full((4, 3, WINDOW, DIM), math.nan)
    assert_same(sample(ring=pool[:, 1].copy_(sample.inputs["ring"])), sample())


def test_equal_weights():
    sample = attention([127, 900_000]).mapped(torch.ones_like)
    out = sample(q=torch.zeros_like(sample.inputs["q"]), sinks=torch.zeros_like(sample.options["sinks"]))
    assert_same(out, torch.full_like(out, 133 / 134))


def test_the_sink_is_not_in_the_maximum():
    sample = attention([63, 63]).mapped(torch.zeros_like)
    q, ring, block = sample.inputs.values()
    q[..., 0] = ring[:, :64, 1] = block[..., 0] = 1
    out = sample(scale=math.log(3), sinks=torch.full_like(sample.options["sinks"], 2 * math.log(3)))[..., 1]
    assert_same(out, torch.full_like(out, 8 / 11))


@uncompiled_routes
def test_fp16_rounds_to_fp16():
    sample = attention().mapped(torch.Tensor.half)
    truth = oracle.draft_attention(**sample.inputs, **sample.options)
    torch.testing.assert_close(sample(), truth, rtol=2**-10, atol=truth.abs().max().item() / 2**11)


def test_extreme_sinks():
    assert_right(attention(sinks=indices([-math.inf, -200, 30, 200] * 4, torch.float32)))


@pytest.mark.parametrize("times", [heavy(8), 32])
def test_large_inputs(times):
    assert_right(attention([62, 300, 127, 64], times=times))


@pytest.mark.heavy
def test_each_call_takes_its_own_scale():
    sample = attention()
    for scale in (None, 0.02, -0.02, 0):
        assert_right(sample.given(scale=scale))


def test_nan_stays_in_its_request_and_leaves_nothing_behind():
    sample = attention([62, 300, 5])
    clean, spoilt = sample(), sample.mapped(torch.clone)
    spoilt.inputs["block"][1, 2] = spoilt.inputs["q"][0, 1, 3] = math.nan
    expected = clean.clone()
    expected[1] = expected[0, 1, 3] = math.nan
    assert_same(spoilt(), expected)
    sample.mapped(lambda x: torch.full_like(x, math.nan))()  # fills shared memory
    assert_same(sample(), clean)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "values"), [("slots", (-1, 4, 2**31 - 1, 2**32)), ("last", (-2, -(2**31), -(2**32)))])
def test_an_index_out_of_range_turns_its_request_into_nan(name, values):
    sample = attention(index=torch.int64)
    expected = sample()
    expected[1] = math.nan
    for value in values:
        sample.options[name][1] = value
        assert_same(sample(), expected)


@pytest.mark.parametrize(("name", "value"), [("slots", -1), ("slots", 4), ("last", -2)])
def test_where_indices_are_checked_one_out_of_range_raises(name, value, monkeypatch):
    sample = attention(heads=8, tokens=1)
    sample()
    monkeypatch.setenv("TILEWAY_CHECK", "1")
    sample.options[name][1] = value
    with pytest.raises(ValueError, match=f"{name}.*got {value}"):
        sample()


def test_the_largest_32_bit_position():
    assert_right(attention([2**31 - 1, 2**31 - 2]))


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@fast_routes
def test_offsets_beyond_2_31():
    sample = attention([62, 300, 127])
    sample = sample.given(**{name: sample.tensors[name][sample.options["slots"]] for name in ("ring", "positions")})
    sample = sample.given(slots=indices([0, 1, 2]))
    expected = sample.truth()
    for name, x in (sample.inputs | {"out": sample().zero_()}).items():
        for axis in range(x.dim() - 1):
            assert_follows(sample(**{name: far_apart(x, axis)}), expected)
