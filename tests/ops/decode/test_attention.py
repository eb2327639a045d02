"""`decode_attention` against float64, argument by argument."""

import math

import pytest
import torch
import torch.nn.functional as F

import tileway
from support.decode import (
    FP8,
    amid_nan,
    assert_appends,
    assert_near,
    assert_right,
    attention,
    head_scales,
    logits,
    memory,
    on_gpu,
)
from support.routes import DEVICE, heavy, only, uncompiled_routes
from support.tensors import assert_same, indices, noise, spaced

pytestmark = pytest.mark.usefixtures("route")

HALF = torch.float16
LENGTHS = [0, 1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 200]


@only("reference")
def test_it_agrees_with_pytorch():
    q, k, v = attention(20, tokens=3, heads=(6, 2), dtype=torch.float64).inputs.values()
    behind = torch.arange(17, 20, device=DEVICE)[:, None] - torch.arange(20, device=DEVICE)
    operands = (x.transpose(1, 2) for x in (q, k, v))
    expected = F.scaled_dot_product_attention(*operands, (behind >= 0) & (behind < 5), enable_gqa=True)
    torch.testing.assert_close(tileway.decode_attention(q, k, v, window=5), expected.transpose(1, 2))


def test_each_query_sees_exactly_its_keys():
    sample = attention(64, [64, 40, 2, 9, 0], starts=[0, 35, 0, 20, 0], tokens=3, window=7)
    marks = torch.eye(64, dtype=torch.bfloat16, device=DEVICE)[None, :, None].repeat(5, 1, 2, 1)
    out, lse = sample(q=torch.zeros_like(sample.inputs["q"]), v=marks)
    seen = [range(55, 62), range(56, 63), range(57, 64), range(35, 38), range(35, 39), range(35, 40), [], [0], [0, 1]]
    seen += [[]] * 6
    assert [row.nonzero()[:, 0].tolist() for row in out[:, :, 3].flatten(0, 1)] == [list(keys) for keys in seen]
    torch.testing.assert_close(lse[:, :, 3].flatten(), indices([len(keys) for keys in seen]).log())


def test_ragged_lengths():
    assert_right(attention(200, LENGTHS))


@pytest.mark.parametrize("page", [None, 16])
def test_every_option_at_once_in_a_split_call(page):
    options = {"window": 600, "sinks": logits(10), "softcap": 3.0, "k_scale": 0.7, "v_scale": noise(1).float()}
    shapes = {"tokens": 4, "heads": (10, 2), "dim": 128, "page": page, "cache": FP8 if page else None}
    assert_right(attention(700, [700, 3, 400], starts=[0, 1, 77], **shapes, **options))


@uncompiled_routes
@pytest.mark.parametrize("heads", [(1, 1), (3, 1), (10, 2), heavy((28, 4)), heavy((17, 1)), (128, 1)], ids=str)
@pytest.mark.parametrize("tokens", [1, heavy(2), heavy(3), heavy(9), heavy(16)])
def test_any_group_and_number_of_tokens(heads, tokens):
    assert_right(attention(300, [300, 5], heads=heads, tokens=tokens))


@uncompiled_routes
@pytest.mark.parametrize("transposed", [False, heavy(True)], ids=["rows", "transposed"])
@pytest.mark.parametrize("dim", [64, heavy(128), heavy(256), 512])
@pytest.mark.parametrize(
    ("dtype", "cache"), [heavy(torch.bfloat16, None), heavy(torch.bfloat16, FP8), (HALF, None), (HALF, FP8)], ids=str
)
def test_each_type_and_head_size(dtype, cache, dim, transposed):
    assert_right(attention(600, [599, 37], tokens=5, dim=dim, dtype=dtype, cache=cache, transposed=transposed))


@pytest.mark.parametrize("tokens", [17, heavy(33), heavy(100), on_gpu(300)])
def test_many_tokens(tokens):
    assert_right(attention(tokens + 40, [tokens + 40, tokens - 3], tokens=tokens, heads=(2, 1)))


@pytest.mark.gpu
@uncompiled_routes
@pytest.mark.parametrize("options", [{}, {"window": 5, "page": 16}, {"window": 300, "cache": FP8}], ids=str)
@pytest.mark.parametrize("tokens", [17, 33, 100, 300])
def test_many_tokens_in_a_split_call(tokens, options):
    assert_right(attention(2000, [2000, 265], starts=[0, 250], tokens=tokens, heads=(6, 2), dim=128, **options))


def test_q_lengths_take_the_place_of_the_number_of_tokens():
    sample = attention(64, [64, 40, 9, 1], q_lengths=[3, 1, 0, 2], tokens=3, window=4)
    marks = torch.eye(64, dtype=torch.bfloat16, device=DEVICE)[None, :, None].repeat(4, 1, 2, 1)
    out, lse = sample(q=sample.inputs["q"] * 0, v=marks)
    seen = [range(58, 62), range(59, 63), range(60, 64), range(36, 40), *[[]] * 6, [0], []]
    assert [row.nonzero()[:, 0].tolist() for row in out[:, :, 3].flatten(0, 1)] == [list(keys) for keys in seen]
    torch.testing.assert_close(lse[:, :, 3].flatten(), indices([len(keys) for keys in seen]).log())


@uncompiled_routes
@pytest.mark.parametrize("cache", [heavy(None), FP8], ids=str)
@pytest.mark.parametrize(("keys", "tokens", "heads"), [(70, 5, (4, 1)), on_gpu(3000, 40, (6, 2))], ids=str)
def test_rows_beyond_q_lengths_give_zeros_whatever_they_hold(keys, tokens, heads, cache):
    counts, options = [tokens, 2, 0, tokens - 1], {"page": 16, "index": torch.int64, "sinks": logits(heads[0])}
    sample = attention(
        keys, [keys, keys - 9, 30, 3], q_lengths=counts, tokens=tokens, heads=heads, cache=cache, **options
    )
    out, lse = sample(out=torch.full_like(sample.inputs["q"], math.nan))
    assert_near((out, lse), sample.truth())
    assert_same((out[1, 2:], out[2]), (torch.zeros_like(out[1, 2:]), torch.zeros_like(out[2])))


def assert_right_amid_nan(dim, keys, **options):
    """Reading, and then writing too. A stray read gives NaN, and a stray write changes the NaN's bytes."""
    shapes = {"tokens": 3, "heads": (6, 2), "dim": dim}
    sample = attention(keys, [keys - 1, 18][: 1 + (keys > 40)], append=True, **shapes, **options).mapped(amid_nan)
    assert_appends(sample)
    out = amid_nan(torch.zeros_like(sample.inputs["q"]))
    sample(out=out)
    assert_same(memory(out), memory(amid_nan(sample()[0])))


@uncompiled_routes
@pytest.mark.parametrize("dim", [8, heavy(40), 72, *map(heavy, (80, 96, 112, 136, 192, 248))])
def test_any_head_size_in_place(dim):
    assert_right_amid_nan(dim, 24)


@pytest.mark.parametrize(("dim", "options"), [(96, {"page": 8}), (136, {"cache": FP8, "transposed": True})], ids=str)
def test_a_head_size_that_is_no_power_of_two_on_every_route(dim, options):
    assert_right_amid_nan(dim, 24, **options)


@pytest.mark.gpu
@only("cubin")
@pytest.mark.parametrize("transposed", [False, True], ids=["rows", "transposed"])
@pytest.mark.parametrize(
    ("dtype", "cache"), [(torch.bfloat16, None), (torch.bfloat16, FP8), (HALF, None), (HALF, FP8)], ids=str
)
@pytest.mark.parametrize("dim", [8, 40, 72, 80, 96, 112, 136, 192, 248])
def test_any_head_size_of_each_type_in_a_split_call(dim, dtype, cache, transposed):
    assert_right_amid_nan(dim, 600, dtype=dtype, cache=cache, transposed=transposed)


@uncompiled_routes
@pytest.mark.parametrize("transposed", [False, heavy(True)], ids=["rows", "transposed"])
@pytest.mark.parametrize("page", [1, 3, heavy(4), heavy(12), 16, heavy(17), heavy(64), 256, heavy(1000)])
def test_any_page_size(page, transposed):
    assert_right(attention(600, [600, 0, 49, 257], starts=[0, 0, 18, 3], tokens=2, page=page, transposed=transposed))


def test_without_lengths_every_page_counts_and_sequences_may_share_them():
    sample = attention(64, page=16)
    sample.options["page_table"][1, :3] = sample.options["page_table"][0, :3]
    assert_right(sample)


@uncompiled_routes
@pytest.mark.parametrize("page", [None, heavy(4)])
@pytest.mark.parametrize("window", [1, heavy(2), heavy(16), 17, heavy(240), 300, 2**31 - 1])
def test_a_window(window, page):
    assert_right(attention(700, [700, 2, 333], tokens=4, window=window, page=page))


@uncompiled_routes
def test_a_window_wider_than_32_bits_hides_nothing():
    sample = attention(70, [70, 5])
    assert_same(sample(window=2**32 + 1), sample())


@pytest.mark.parametrize("keys", [70, heavy(1000)])
def test_a_query_with_no_key_gives_zeros_even_with_sinks(keys):
    out, lse = attention(keys, [0, 30, 30, keys], starts=[0, 30, 60, keys], sinks=logits(4))()
    assert_same((out, lse), (torch.zeros_like(out), torch.full_like(lse, -math.inf)))


@uncompiled_routes
@pytest.mark.parametrize("shape", [{"keys": 0}, {"keys": 0, "page": 16}, {"tokens": 0}], ids=str)
def test_an_empty_cache_or_no_tokens(shape):
    sample = attention(**shape)
    out, lse = sample()
    assert_same((out, lse), (torch.zeros_like(sample.inputs["q"]), lse.new_full(out.shape[:3], -math.inf)))


@uncompiled_routes
def test_a_sink_joins_the_denominator_alone():
    sample = attention(3).mapped(torch.ones_like)
    out, lse = sample(scale=0, sinks=indices([0, math.log(9), -math.inf, 200], torch.float32))
    assert_same(out[0, 0, :, 0].tolist(), [3 / 4, 1 / 4, 1.0, 0.0])
    torch.testing.assert_close(lse, torch.full_like(lse, math.log(3)))


@uncompiled_routes
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, heavy(HALF), heavy(torch.float64)], ids=str)
def test_sinks_and_scales_of_any_float_type(dtype):
    scales = {"k_scale": indices(0.5, dtype), "v_scale": indices([-3], dtype)}
    sample = attention(70, [70, 9], cache=FP8, sinks=logits(4, dtype), softcap=2.0)
    assert_near(sample(**scales), sample.given(k_scale=0.5, v_scale=-3).truth())


@pytest.mark.parametrize(
    ("keys", "dtype"), [(20, torch.float32), heavy(20, torch.bfloat16), on_gpu(900, HALF)], ids=str
)
def test_a_scale_for_each_kv_head(keys, dtype):
    scales = head_scales(3, dtype)
    sample = attention(keys, [keys], heads=(6, 3), cache=FP8, softcap=2.0, **scales)
    assert_right(sample.given(k_scale=spaced(scales["k_scale"])))
    assert_right(sample.given(k_scale=0.5))


@only("reference")
def test_a_head_takes_its_own_scales():
    sample = attention(20, heads=(4, 2), dtype=torch.float64)
    factors = indices([2, 0.25], torch.float32)
    scaled = sample.given(k=sample.inputs["k"] * factors[:, None], v=sample.inputs["v"] / factors[:, None])
    torch.testing.assert_close(sample(k_scale=factors, v_scale=1 / factors), scaled())


@uncompiled_routes
@pytest.mark.filterwarnings("ignore:overflow encountered")  # in the interpreter, in a branch that is not taken
def test_a_softcap_at_or_past_the_limits_of_fp32():
    sample = attention(70, [70, 9])
    for softcap in (torch.finfo(torch.float32).max, 1e300):
        assert_near(sample(softcap=softcap), sample.truth())
    assert_near(sample(softcap=1e-300), sample.given(scale=0).truth())


@uncompiled_routes
def test_the_scales_multiply_the_cache_before_the_softcap():
    sample = attention(70, [70, 9], softcap=2.0)
    scaled = sample.given(k=sample.inputs["k"] * 4, v=sample.inputs["v"] / 2)
    assert_near(sample(k_scale=4, v_scale=0.5), scaled.truth())


@uncompiled_routes
@pytest.mark.parametrize("dtype", [torch.bfloat16, HALF], ids=str)
def test_every_fp8_number_is_read_exactly(dtype):
    sample = attention(1, batch=1, heads=(4, 4), dtype=dtype, cache=FP8)
    numbers = [0 if bits % 128 == 127 else bits for bits in range(256)]
    v = indices(numbers, torch.uint8).view(FP8).view(1, 1, 4, 64)
    assert_same(sample(v=v)[0], v.to(dtype))


@uncompiled_routes
@pytest.mark.parametrize("power", [-60, 60])
def test_an_fp8_cache_takes_bf16_queries_beyond_the_range_of_fp16(power):
    sample = attention(70, [70, 9], heads=(24, 2), cache=FP8)
    q = sample.inputs["q"]
    q[0, :, 0], q[0, :, 1], q[0, :, 10] = 0, q[0, :, 1] / 4096, q[0, :, 10] * 8
    assert_near(sample(q=q * 2.0**power, scale=2.0**-power / 8), sample.truth())


@pytest.mark.gpu
@only("cubin")
def test_an_fp8_cache_keeps_weights_far_below_the_largest():
    """As behind a sink, which takes nearly all the weight and has no value."""
    sample = attention(16, batch=1, heads=(1, 1), cache=FP8)
    q, k, v = (x.float() for x in sample.inputs.values())
    q[..., 0], k[..., 0], k[:, 0], v[:, 0] = 16, 0, 0, 0
    k[:, 0, :, 0] = 9  # a score of 18
    assert_right(sample.given(q=q.bfloat16(), k=k.to(FP8), v=v.to(FP8)))


@uncompiled_routes
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, HALF], ids=str)
def test_a_visible_fp8_nan_of_either_sign_reaches_what_it_feeds(dtype, transposed):
    sample = attention(72, [70, 9], dtype=dtype, cache=FP8, transposed=transposed)
    out, lse = sample()
    k, v = (sample.inputs[name].view(torch.uint8) for name in "kv")
    for i, bits in enumerate([0x7F, 0xFF, 0xFF, 0x7F]):  # each byte of a word, along keys and along channels
        v[0, i, 0, i] = bits
    k[1, 2, 1, 7] = 0xFF
    out[0, :, :2, :4] = out[1, :, 2:] = lse[1, :, 2:] = math.nan
    assert_same(sample(), (out, lse))


@pytest.mark.heavy
@uncompiled_routes
def test_each_call_takes_its_own_numbers():
    sample = attention(70, [70, 9])
    calls = {"scale": (0.3, -0.2, 0), "window": (5, 6), "softcap": (0.5, 50), "k_scale": (2, -1), "v_scale": (2, 0)}
    for name, values in calls.items():
        for value in values:
            assert_right(sample.given(**{name: value}))
    assert_right(sample.mapped(torch.Tensor.half))
    assert_right(sample.given(starts=sample.options["lengths"] // 2))
    assert_same(sample(return_lse=False), sample()[0])


@pytest.mark.parametrize("times", [8, 32])
def test_large_inputs(times):
    attention(200, [200, 65], times=times).assert_accurate()


def test_keys_that_are_not_there_get_no_weight():
    sample = attention(200, [65, 129], stale=0)
    sample.inputs["q"][..., 0] = 40
    sample.inputs["k"][0, :65, :, 0] = sample.inputs["k"][1, :129, :, 0] = -40  # every score is near -200
    assert_right(sample)


@only("triton", "reference")
def test_mla_with_v_as_a_view_of_k():
    sample = attention(320, [300, 17], tokens=2, heads=(16, 1), dim=576, page=64, scale=192**-0.5)
    assert_right(sample.given(v=sample.inputs["k"][..., :512]))


@only("reference")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_reference_takes_any_head_size_and_number_of_tokens(dtype):
    sample = attention(70, [70, 30], tokens=20, dim=20, dtype=dtype)
    torch.testing.assert_close(
        sample(), tuple(x.to(each) for x, each in zip(sample.truth(), (dtype, torch.float32), strict=True))
    )


@uncompiled_routes
def test_autocast_leaves_an_fp8_cache():
    sample = attention(70, [70, 9], cache=FP8)
    expected = sample()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        assert_same(sample(q=sample.inputs["q"].float()), expected)
