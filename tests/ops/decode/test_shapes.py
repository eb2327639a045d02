"""The cosine with the rounded truth, at short and long lengths, and calls drawn at random."""

import random

import pytest
import torch

from support.decode import FP8, assert_near, assert_right, attention, logits
from support.routes import HAS_GPU, fast_routes, heavy, uncompiled_routes

pytestmark = pytest.mark.usefixtures("route")


def assert_cosine(sample):
    results, truths = sample(), sample.truth()
    out, truth = (x.bfloat16().double().flatten() for x in (results[0], truths[0]))
    assert torch.cosine_similarity(out, truth, dim=0) >= 0.999998
    assert_near(results, truths)


@uncompiled_routes
@pytest.mark.parametrize("transposed", [False, True], ids=["rows", "transposed"])
@pytest.mark.parametrize("dim", [64, heavy(128), heavy(256)])
@pytest.mark.parametrize("keys", [heavy(64), 128])
@pytest.mark.parametrize("heads", [heavy((8, 8)), heavy((8, 4)), (8, 2), heavy((8, 1)), (128, 1)], ids=str)
def test_the_cosine(heads, keys, dim, transposed):
    assert_cosine(attention(keys, heads=heads, dim=dim, transposed=transposed))


@pytest.mark.gpu
@fast_routes
@pytest.mark.parametrize(
    "call",
    [
        {"keys": 128, "heads": (128, 1), "dim": 256, "transposed": True},
        {"keys": 131_072, "batch": 1, "heads": (4, 1), "dim": 128},
        {"keys": 20_000, "lengths": [20_000, 1, 8193, 0, 300], "heads": (4, 1), "dim": 128, "page": 16},
        {"keys": 2000, "tokens": 33, "heads": (4, 1), "dim": 96},
    ],
    ids=["wide", "long", "long_and_ragged", "many_tokens_of_96"],
)
def test_the_cosine_on_the_gpu(call):
    assert_cosine(attention(**call))


@pytest.mark.heavy
@uncompiled_routes
@pytest.mark.parametrize("transposed", [False, True], ids=["rows", "transposed"])
@pytest.mark.parametrize("dim", [64, 512])
def test_the_cosine_at_a_long_length(dim, transposed):
    assert_cosine(attention(8192, batch=1, heads=(8, 1), dim=dim, transposed=transposed))


@uncompiled_routes
@pytest.mark.parametrize("seed", [*range(6), *map(heavy, range(6, 100 if HAS_GPU else 30))])
def test_a_random_call(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    keys, batch, kv_heads = 4 * draw.randint(1, draw.choice([10, 80, 400])), draw.randint(1, 4), draw.randint(1, 3)
    heads = kv_heads * draw.choice([1, 2, 3, 4, 5, 7, 8, 16])
    optional = {
        "starts": [draw.randint(0, keys // 2) for _ in range(batch)],
        "page": draw.choice([1, 2, 5, 8, 16, 24, 32, 100, 128]),
        "window": draw.randint(1, keys),
        "sinks": logits(heads),
        "softcap": draw.uniform(1, 30),
        "scale": draw.uniform(-0.1, 0.1),
        "k_scale": draw.uniform(0.5, 2),
        "v_scale": draw.uniform(0.5, 2),
        "transposed": True,
        "dtype": torch.float16,
        "cache": FP8,
        "index": torch.int64,
    }
    options = {name: value for name, value in optional.items() if draw.random() < 0.4}
    shapes = {"tokens": draw.choice([1, draw.randint(2, 16)]), "dim": draw.choice([64, 128, 256, 512])}
    lengths = [draw.randint(0, keys) for _ in range(batch)]
    assert_right(attention(keys, lengths, heads=(heads, kv_heads), **shapes, **options))
