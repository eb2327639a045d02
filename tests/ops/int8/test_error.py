"""The error bounds of `precision="int8"`, on the routes that have 8-bit products."""

import pytest
import torch

from support.int8 import SAMPLES, assert_near, assert_within, out_of, unmasked
from support.routes import only
from support.tensors import noise
from tileway.measure.accuracy import INT8_ON_HARD_INPUTS, relative_error
from tileway.measure.families.attention import oracle

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.usefixtures("route"),
    only("cubin"),
    pytest.mark.parametrize("name", SAMPLES),
]

OTHERS = 30_000  # keys beside the sink
dtypes = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
dims = pytest.mark.parametrize("dim", [64, 128, 80])
long_kinds = pytest.mark.parametrize(
    ("dim", "dtype"), [(128, torch.bfloat16), (64, torch.float16), (80, torch.bfloat16)], ids=str
)


def assert_long_rows_within(limit, name, dtype, *qkv):
    qkv = [x.to(dtype) for x in qkv]
    assert_near(unmasked(name, *qkv), oracle.attention(*(x.double() for x in qkv)), limit)


def long_rows(dim):
    return [noise(1, tokens, 1, dim, dtype=torch.float32) for tokens in (128, OTHERS + 1, OTHERS + 1)]


@dtypes
@pytest.mark.parametrize("dim", [64, 128, 72, 80, 96, 112])
def test_noise(name, dim, dtype):
    assert_within(SAMPLES[name](dim=dim, dtype=dtype))


@dtypes
@dims
def test_four_channels_of_k_with_a_large_mean(name, dim, dtype):
    sample = SAMPLES[name](dim=dim, dtype=dtype)
    sample.inputs["k"][..., [0, 7, 33, dim - 1]] += 30
    assert_within(sample, INT8_ON_HARD_INPUTS)


@dtypes
@dims
@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_small_and_large_values(name, factor, dim, dtype):
    sample = SAMPLES[name](dim=dim, dtype=dtype)
    assert_within(sample.given(v=factor * sample.inputs["v"]), INT8_ON_HARD_INPUTS)


@long_kinds
@pytest.mark.parametrize("place", [0, OTHERS // 2 + 5, OTHERS], ids=["first", "middle", "last"])
def test_a_sink_whose_value_is_zero(name, place, dim, dtype):
    """Each of the other keys has a weight that would underflow in 8 bits, yet they make the whole output."""
    q, k, v = long_rows(dim)
    direction = torch.nn.functional.normalize(noise(dim, dtype=torch.float32), dim=0)
    q, k = (x - (x @ direction)[..., None] * direction for x in (q, k))
    shared = direction * (12 * dim**0.5) ** 0.5  # Its score with itself is 12.
    k[:, place], v[:, place] = shared, 0
    assert_long_rows_within(INT8_ON_HARD_INPUTS, name, dtype, q + shared, k, v)


@long_kinds
def test_long_rows_of_values_with_a_mean(name, dim, dtype):
    """Roundings average out here, so only a bias is left, as from an accumulator that drops small terms."""
    q, k, v = long_rows(dim)
    assert_long_rows_within(0.01, name, dtype, q, k, v + 3)


@dims
def test_the_products_really_have_8_bits(name, dim):
    """fp16 products err by less than 0.1%, and 8-bit scores alone by more than 0.5%."""
    sample = SAMPLES[name](dim=dim, dtype=torch.float16)
    full, int8 = (out_of(sample(precision=precision)) for precision in ("full", "int8"))
    truth = out_of(sample.truth())
    assert relative_error(full, truth) < 1e-3
    assert relative_error(int8, truth) > 5e-3
