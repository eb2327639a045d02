"""Values that have turned the output of other 8-bit kernels into NaN or a black frame."""

import math

import pytest
import torch

from support.int8 import SAMPLES, assert_near, assert_within, out_of, unmasked
from support.operations import LARGE, in_int8
from support.routes import DEVICE, only
from support.tensors import assert_same, noise
from tileway.measure.accuracy import INT8_ON_HARD_INPUTS, INT8_ON_NOISE
from tileway.measure.families.attention import oracle

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("route"),
    only("cubin"),
    pytest.mark.parametrize("name", SAMPLES),
]

PARTS = {"a block": (slice(None), slice(64)), "a channel": (..., 5), "all": ...}


@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("tensors", ["q", "k", "v", "qkv"])
def test_zeros(name, tensors, part):
    sample = SAMPLES[name](dim=128)
    for each in tensors:
        sample.inputs[each][PARTS[part]] = 0
    assert_within(sample)


@pytest.mark.parametrize("dim", [64, 128])
def test_65_keys_far_below_zero_leave_no_weight_to_the_padding(name, dim):
    q, k, v = (noise(2, 65, 2, dim) for _ in range(3))
    q[..., :4] = 3
    k[..., :4] -= 30
    assert_near(unmasked(name, q, k, v), oracle.attention(q.double(), k.double(), v.double()), INT8_ON_HARD_INPUTS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("factor", [32, 1e4])
def test_large_inputs_give_rows_of_the_right_size(name, factor, dtype):
    """One key takes nearly all the weight. Rounding may hand that to a close rival, so only the size is judged."""
    sample = SAMPLES[name](dim=128, dtype=dtype).mapped(lambda x: factor * x)
    size = out_of(sample()).double().norm(dim=3) / (factor * math.sqrt(128))
    assert 0.3 < size.min() <= size.max() < 1.5


@pytest.mark.parametrize("score", [1e4, 1e10, 1e20])
@pytest.mark.parametrize("place", [0, 500])
def test_a_key_with_a_huge_score_gives_its_value(name, place, score):
    q, k, v = (noise(1, 700, 2, 128) for _ in range(3))
    q[..., 0], k[..., 0] = (score * 128**0.5) ** 0.5, 0
    k[:, place, :, 0] = q[0, 0, 0, 0]
    assert_near(unmasked(name, q, k, v), v[:, place, None].expand_as(v).double(), INT8_ON_HARD_INPUTS)


@pytest.mark.parametrize("mean", [3000, 60_000])
def test_large_fp16_values(name, mean):
    sample = SAMPLES[name](dim=128, dtype=torch.float16)
    assert_within(sample.given(v=mean + 100 * sample.inputs["v"]), INT8_ON_HARD_INPUTS)


def test_tiny_queries_against_huge_keys(name):
    sample = SAMPLES[name]()
    assert_within(sample.given(q=sample.inputs["q"] * 2**-20, k=sample.inputs["k"] * 2**20))


@pytest.mark.parametrize("scale", [-0.125, 0.0])
def test_a_negative_scale_and_a_scale_of_zero(name, scale):
    assert_within(SAMPLES[name](scale=scale))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("tensor", ["q", "k", "v"])
def test_nan_stays_in_its_sample_and_head(name, tensor, value):
    sample = SAMPLES[name]()
    clean, x = out_of(sample()), sample.inputs[tensor]
    x[1, ::7, 0] = value
    spoilt, group = out_of(sample()), clean.shape[2] // x.shape[2]
    assert_same((spoilt[0], spoilt[1, :, group:]), (clean[0], clean[1, :, group:]))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("tensor", "qkv")
def test_one_number_that_is_not_finite_shows_in_the_output(name, tensor, value):
    """No 8-bit integer can hold it. Its token is not among those from which the keys' mean is taken."""
    qkv = {each: noise(1, 2048, 1, 64) for each in "qkv"}
    qkv[tensor][0, 2040, 0, 5] = value
    assert not unmasked(name, *qkv.values())[0, 2040, 0, 5].isfinite()


@pytest.mark.usefixtures("deterministic")
def test_the_same_call_gives_the_same_bits(name):
    sample = in_int8(LARGE[name]()) if name in LARGE else SAMPLES[name](dim=128)
    first = sample()
    assert out_of(first).isfinite().all()
    for _ in range(3):
        assert_same(sample(), first)


@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize("shape", [(1, 64, 66_000, 64), (66_000, 64, 1, 64)], ids=["heads", "samples"])
def test_more_than_a_grid_axis_holds(name, shape):
    def ends(x):
        heads = x.transpose(1, 2).flatten(0, 1)
        return torch.cat([heads[:2], heads[-2:]])[:, :, None]

    qkv = [torch.randn(shape, dtype=torch.bfloat16, device=DEVICE) for _ in range(3)]
    out = unmasked(name, *qkv)
    assert out.isfinite().all()
    assert_near(ends(out), oracle.attention(*(ends(x).double() for x in qkv)), INT8_ON_NOISE)
