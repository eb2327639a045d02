"""`k_new` and `v_new`. Each test compares every byte of the cache's memory with what the oracle writes."""

import math

import pytest
import torch

from support.decode import (
    FP8,
    NEW,
    amid_nan,
    assert_appends,
    assert_near,
    assert_same_cache,
    attention,
    by_hand,
    head_scales,
    logits,
    on_gpu,
)
from support.routes import DEVICE, HAS_GPU, fast_routes, heavy, only, uncompiled_routes
from support.tensors import COPIED, READ_IN_PLACE, assert_same, far_apart, indices
from tileway.ops import plans

pytestmark = pytest.mark.usefixtures("route")

HALF = torch.float16
CACHES = {
    "contiguous": {},
    "paged": {"page": 16},
    "transposed": {"transposed": True},
    "fp8": {"cache": FP8, "k_scale": 0.3, "v_scale": 1.7},
    "paged_transposed_fp8": {"page": 4, "transposed": True, "cache": FP8, "k_scale": 0.7},
}


def appending(keys=24, lengths=(24, 17), *, tokens=3, heads=(2, 1), **options):
    return attention(keys, lengths and list(lengths), tokens=tokens, heads=heads, append=True, **options)


def test_each_token_lands_at_its_position():
    """The expected cache is spelt out, so this holds the oracle to the definition too."""
    sample = appending(4, [4, 3, 2, 0, 4], q_lengths=[3, 1, 3, 3, 0]).mapped(torch.zeros_like)
    marks = indices([1, 2, 3], torch.bfloat16)[:, None, None]
    sample.inputs["k_new"] += marks
    sample.inputs["v_new"] -= marks
    written = by_hand(sample)
    sample()
    expected = indices([[0, 1, 2, 3], [0, 0, 1, 0], [2, 3, 0, 0], [0] * 4, [0] * 4], torch.bfloat16)
    expected = expected[..., None, None].expand(5, 4, 1, 64)
    assert_same([(each.inputs["k"], each.inputs["v"]) for each in (sample, written)], [(expected, -expected)] * 2)


@pytest.mark.parametrize("cache", CACHES)
def test_each_kind_of_cache(cache):
    """The second sequence's new keys straddle a page and a step of 16 keys."""
    assert_appends(appending(**CACHES[cache]).mapped(amid_nan))


@pytest.mark.gpu
@uncompiled_routes
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize(("tokens", "heads"), [(1, (8, 8)), (1, (128, 1)), (5, (7, 1)), (33, (4, 2))], ids=str)
def test_a_short_cache_at_every_edge(tokens, heads, cache):
    lengths = [0, 1, 2, 15, 16, 17, 18, 33, 64, 65, 119, 120]
    assert_appends(appending(120, lengths, tokens=tokens, heads=heads, dim=128, **CACHES[cache]))


@pytest.mark.gpu
@only("cubin")
@pytest.mark.parametrize("cache", CACHES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, HALF], ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_each_type_and_head_size(dim, dtype, cache):
    assert_appends(appending(600, [600, 258, 2], tokens=5, heads=(8, 2), dim=dim, dtype=dtype, **CACHES[cache]))


def test_new_keys_that_straddle_a_split_and_several_row_tiles():
    assert_appends(appending(300, [258], tokens=5, heads=(4, 1)))


@pytest.mark.gpu
@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize("cache", ["contiguous", "paged_transposed_fp8"])
@pytest.mark.parametrize(
    ("keys", "lengths", "tokens"),
    [(1024, [256, 257, 259, 514], 4), (1024, [1024, 520, 270], 40), (700, [700], 300), (20_000, [20_000, 4100], 7)],
    ids=["edges", "row_tiles", "whole_splits", "many_splits"],
)
def test_a_long_cache(keys, lengths, tokens, cache, is_deterministic, request):
    if is_deterministic:
        request.getfixturevalue("deterministic")
    assert_appends(appending(keys, lengths, tokens=tokens, **CACHES[cache]))


@uncompiled_routes
@pytest.mark.parametrize("page", [None, heavy(8)])
def test_without_lengths_the_new_tokens_end_the_cache(page):
    assert_appends(appending(24, None, page=page))


@pytest.mark.parametrize("page", [heavy(None), 4])
def test_tokens_that_starts_hides_are_written_too(page):
    assert_appends(appending(40, [20, 20, 18], starts=[19, 40, 18], tokens=5, page=page))


@uncompiled_routes
@pytest.mark.parametrize(("keys", "tokens"), [(24, 19), on_gpu(600, 19), on_gpu(600, 300)])
def test_a_window_shorter_than_the_new_tokens(keys, tokens):
    assert_appends(appending(keys, [keys], tokens=tokens, window=2, page=4))


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 3])
def test_hidden_tokens_in_a_split_call(window):
    options = {"window": window} if window else {}
    assert_appends(appending(900, [900, 900, 520, 270], starts=[880, 900, 900, 0], tokens=40, page=16, **options))


@pytest.mark.parametrize(("keys", "tokens"), [(24, 4), on_gpu(1500, 35)])
def test_every_option_at_once(keys, tokens):
    lists = {"starts": [5, 0, 0], "q_lengths": [tokens, 2, 0], "index": torch.int64}
    options = {"window": keys - 7, "sinks": logits(4), "softcap": 3.0, "page": 3, "cache": FP8, **head_scales(2)}
    assert_appends(appending(keys, [keys, keys - 7, 9], tokens=tokens, heads=(4, 2), **lists, **options))


@uncompiled_routes
def test_a_16_bit_cache_stores_the_values_whatever_its_scales():
    sample = appending(lengths=[17], heads=(2, 2), k_scale=0.3, v_scale=head_scales(2)["v_scale"])
    assert_appends(sample)
    assert_same([sample.inputs[name][:, 14:17] for name in "kv"], [sample.inputs[name] for name in NEW])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of infinities and NaN
@pytest.mark.parametrize(
    ("dtype", "scales"),
    [
        (torch.bfloat16, (1.0, 0.3)),
        heavy(torch.bfloat16, (2.0**-126, -7e30)),
        heavy(torch.bfloat16, None),
        heavy(HALF, (1.0, 11.0)),
    ],
    ids=str,
)
def test_every_16_bit_number_is_stored_as_the_nearest_fp8(dtype, scales, route):
    """With the scale 1 there are ties. With 2⁻¹²⁶ subnormal numbers matter."""
    scales = dict(zip(("k_scale", "v_scale"), scales, strict=True)) if scales else head_scales(8)
    sample = appending(16, [16, 16], tokens=16, heads=(8, 8), dim=256, dtype=dtype, cache=FP8, stale=1, **scales)
    numbers = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(dtype).view(2, 16, 8, 256)
    if route == "triton" and not HAS_GPU:  # A GPU's division drops the sign of a NaN, and the interpreter's keeps it.
        numbers = numbers.where(~numbers.isnan(), numbers.abs())
    sample = sample.given(k_new=numbers, v_new=numbers)
    written = by_hand(sample)
    sample()
    assert_same_cache(sample, written)


@uncompiled_routes
def test_an_fp8_cache_rounds_to_even_saturates_and_keeps_nan():
    sample = appending(1, [1], tokens=1, cache=FP8, v_scale=2.0)
    values = indices([34, 38, 35, 896, 1e4, -math.inf, 2.0**-9, 3 * 2.0**-9, math.nan], torch.bfloat16)
    sample.inputs["v_new"][..., :9] = values
    sample()
    expected = indices([16, 20, 18, 448, 448, -448, 0, 2.0**-8, math.nan], torch.float32)
    assert_same(sample.inputs["v"].float()[0, 0, 0, :9], expected)


def test_an_fp8_scale_of_zero_stores_no_nan():
    sample = appending(lengths=[17], cache=FP8, k_scale=0.0, v_scale=0.0)
    for name in NEW:
        sample.inputs[name][:, 0] = 0
    assert_appends(sample)
    assert all(sample.inputs[name][:, :17].float().isfinite().all() for name in "kv")


@uncompiled_routes
def test_a_cache_made_in_inference_mode_is_written_outside_it():
    sample = appending(lengths=[17])
    with torch.inference_mode():
        cache = {name: sample.inputs[name].clone() for name in "kv"}
    sample(**cache)
    assert_same([x[:, 14:17] for x in cache.values()], [sample.inputs[name] for name in NEW])


@uncompiled_routes
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of NaN
def test_rows_beyond_q_lengths_are_zero_beside_a_value_that_is_nan():
    sample = appending(lengths=[17], q_lengths=[1])
    sample.inputs["v_new"][:, 0] = math.nan
    out, _ = sample()
    assert out[:, 0].isnan().all()
    assert not out[:, 1:].any()


@only("triton", "reference")
@pytest.mark.parametrize("is_shared", [True, heavy(False)], ids=["shared", "apart"])
def test_mla_where_k_new_wins_if_v_is_a_view_of_k(is_shared):
    sample = appending(32, [18], heads=(4, 1), dim=576, page=16, scale=192**-0.5)
    v, v_new = sample.inputs["k" if is_shared else "v"], sample.inputs["v_new"]
    assert_appends(sample.given(v=v[..., :512], v_new=v_new[..., :512]))


@uncompiled_routes
def test_one_tensor_as_both_keys_and_values():
    sample = appending(lengths=[17])
    assert_appends(sample.given(v=sample.inputs["k"], v_new=sample.inputs["k_new"]))


def test_slices_of_a_fused_projection_into_halves_of_one_buffer():
    sample = appending(lengths=[17, 5], heads=(4, 2))
    fused = torch.cat([sample.inputs[name] for name in ("q", *NEW)], 2)
    (q, k_new, v_new), before = fused.split([4, 2, 2], 2), fused.clone()
    k, v = torch.stack([sample.inputs["k"], sample.inputs["v"]], 2).unbind(2)
    assert_appends(sample.given(q=q, k=k, v=v, k_new=k_new, v_new=v_new))
    assert_same(fused, before)


@uncompiled_routes
@pytest.mark.parametrize("names", [heavy(("k",)), heavy(("v",)), heavy(NEW), ("k", "v", *NEW)], ids="+".join)
@pytest.mark.parametrize("layout", [*COPIED, heavy("heads_first"), heavy("seq_first")])
def test_any_layout_also_one_that_needs_a_copy(layout, names):
    sample = appending(22, [17, 22], heads=(2, 2))
    assert_appends(sample.given(**{name: (COPIED | READ_IN_PLACE)[layout](sample.inputs[name]) for name in names}))


@pytest.mark.heavy
@uncompiled_routes
@pytest.mark.parametrize("cache", [None, FP8], ids=str)
def test_a_transposed_v_that_needs_a_copy(cache):
    assert_appends(appending(page=3, transposed=True, cache=cache))


@uncompiled_routes
def test_a_cache_that_grows_under_one_plan():
    whole = appending(300, None, batch=1, tokens=1)
    for keys in (16, 17, 257):
        assert_appends(whole.given(k=whole.inputs["k"][:, :keys], v=whole.inputs["v"][:, :keys]))


@uncompiled_routes
@pytest.mark.parametrize("shape", [{"keys": 0}, {"keys": 0, "page": 16}, {"tokens": 0}, {"batch": 0}], ids=str)
def test_nothing_to_write_or_nowhere_to_write_it(shape):
    sample = appending(lengths=None, **shape)
    before, (out, lse) = sample.mapped(torch.clone), sample()
    assert_same((out, lse), (torch.zeros_like(sample.inputs["q"]), lse.new_full(out.shape[:3], -math.inf)))
    assert_same(sample.inputs, before.inputs)


@uncompiled_routes
@pytest.mark.parametrize("cache", [None, heavy(FP8)], ids=str)
def test_autocast_casts_the_new_tokens(cache):
    sample = appending(lengths=[17], cache=cache)
    written = by_hand(sample)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        results = sample(**{name: sample.inputs[name].float() for name in ("q", *NEW)})
    assert_same_cache(sample, written)
    assert_same(results, written())


@only("reference")
def test_autocast_does_not_write_to_a_cast_copy_of_the_cache():
    sample = appending(dtype=torch.float32)
    with torch.autocast(DEVICE.type, torch.bfloat16), pytest.raises(TypeError, match=r"k must be .*got torch\.float32"):
        sample()


@pytest.fixture
def _unchecked(monkeypatch):
    """A CPU then passes a bad index on to the route, as a GPU does."""
    monkeypatch.setattr(plans, "checks_values", lambda _: False)


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize("keys", [24, on_gpu(1024)])
@pytest.mark.parametrize("cache", ["contiguous", heavy("paged_transposed_fp8")])
@pytest.mark.parametrize("name", ["lengths", "starts", "q_lengths"])
def test_a_sequence_with_an_index_out_of_range_writes_nothing_and_gives_nan(name, cache, keys):
    values = [-1, (3 if name == "q_lengths" else keys) + 1, 2**31 - 1, -(2**31), 2**32 + 2]
    lists = {"starts": [0] * 6, "q_lengths": [3] * 6, "index": torch.int64}
    sample = appending(keys, [keys] * 6, **lists, **CACHES[cache]).mapped(amid_nan)
    expected, wrong = by_hand(sample).truth(), [0, 1, 3, 4, 5]
    sample.options[name][wrong] = indices(values, torch.int64)
    written, (out, lse) = by_hand(sample), sample()
    assert_same_cache(sample, written)
    assert out[wrong].isnan().all()
    assert lse[wrong].isnan().all()
    assert_near((out[2], lse[2]), [x[2] for x in expected])


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize("keys", [32, on_gpu(1024)])
@pytest.mark.parametrize("cache", [{}, heavy({"cache": FP8, "transposed": True})], ids=str)
def test_a_token_on_a_page_out_of_range_is_not_written_but_the_others_are(cache, keys):
    """Only the last token lies on the last page. In the last sequence `starts` hides it."""
    sample = appending(keys, [keys - 15] * 5, starts=[0, 0, 0, 0, keys], page=16, index=torch.int64, **cache)
    sample, pages = sample.mapped(amid_nan), len(sample.inputs["k"])
    expected = by_hand(sample).truth()
    sample.options["page_table"][:, -1] = indices([-1, pages, 2**31 - 1, 2**32 + 1, -2], torch.int64)
    written, (out, lse) = by_hand(sample), sample()
    assert_same_cache(sample, written)
    assert out[:4, 2].isnan().all()
    assert_near((out[:4, :2], lse[:4, :2]), [x[:4, :2] for x in expected])


@pytest.mark.usefixtures("_unchecked")
@uncompiled_routes
def test_a_batch_in_which_nothing_is_written():
    sample = appending(32, [0, 32, 32], page=16).mapped(amid_nan)
    sample.options["lengths"][1], sample.options["page_table"][2, 1] = 33, -1
    before = sample.mapped(amid_nan)
    sample()
    assert_same_cache(sample, before)


@only("reference")
@pytest.mark.parametrize(("name", "value"), [("q_lengths", -1), ("q_lengths", 4), ("lengths", 25), ("page_table", -1)])
def test_where_indices_are_checked_a_bad_one_raises_before_the_write(name, value, monkeypatch):
    """The bad page holds only new tokens that `starts` hides."""
    monkeypatch.setenv("TILEWAY_CHECK", "1")
    sample = appending(starts=[0, 24], q_lengths=[3, 3], page=4)
    sample.options[name][1], before = value, sample.mapped(torch.clone)
    with pytest.raises(ValueError, match=f"{name}.*got {value}"):
        sample()
    assert_same_cache(sample, before)


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@fast_routes
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "seq", "heads"])
def test_offsets_beyond_2_31(axis):
    fresh = appending(40, None, batch=3, heads=(3, 3))
    written = by_hand(fresh)
    for name in ("k", "v", *NEW):
        sample = fresh.mapped(torch.clone)
        sample = sample.given(**{name: far_apart(sample.inputs[name], axis)})
        assert_near(sample(), written.truth())
        assert_same(*([each.inputs["k"], each.inputs["v"]] for each in (sample, written)))
