"""A bad argument raises before any route is chosen, and the message names it."""

import math

import numpy as np
import pytest
import torch

import tileway
from support.arguments import assert_refused, cases
from support.routes import only
from support.tensors import assert_same, coins, indices, noise
from support.vsa import attention, layer, mean, topk

Q = (2, 108, 2, 64)


@cases(
    ({"q": None}, TypeError, "q must be a tensor, got NoneType"),
    ({"q": lambda: noise(*Q[1:])}, ValueError, r"q must be \[batch, seq, heads, dim\].*got shape \(108, 2, 64\)"),
    ({"q": lambda: noise(*Q).int()}, TypeError, "q must be torch.bfloat16 or .*got torch.int32"),
    ({"q": lambda: noise(*Q).to_sparse()}, TypeError, "q must be a dense tensor"),
    ({"k": lambda: noise(*Q).half()}, TypeError, "k must be torch.bfloat16, got torch.float16"),
    ({"k": lambda: noise(*Q).to("meta")}, ValueError, "k must be on .* got meta"),
    ({"k": lambda: noise(2, 108, 1, 64)}, ValueError, r"k must have shape .*got \(2, 108, 1, 64\)"),
    ({"k": lambda: noise(2, 64, 2, 64), "v": lambda: noise(2, 64, 2, 64)}, ValueError, "k must have .*q's shape"),
    ({"v": lambda: noise(2, 108, 2, 128)}, ValueError, "v must have shape"),
    ({"grid": (3, 4, 8)}, ValueError, "q must hold 96 tokens"),
    ({"grid": (12, 9)}, ValueError, "grid must hold 3 integers"),
    ({"grid": (-3, -4, 9)}, ValueError, "grid must be at least 1, got -3"),
    ({"grid": (3.0, 4, 9)}, TypeError, "grid must be an integer, got float"),
    ({"grid": 108}, TypeError, "grid must be a tuple or list"),
    ({"tile": (3, 4, 4)}, ValueError, "tile must have a volume of 64, 128 or 256.*48"),
    ({"tile": (-4, -4, 4)}, ValueError, "tile must be at least 1"),
    ({"prefix": 1}, ValueError, "q must hold 109 tokens"),
    ({"prefix": (5, -5)}, ValueError, "prefix must be at least 0, got -5"),
    ({"topk": None}, ValueError, "exactly one of sparsity, topk and mask, got none"),
    ({"sparsity": 0}, ValueError, "exactly one of .* got sparsity and topk"),
    ({"topk": 0}, ValueError, "topk must be at least 1, got 0"),
    ({"topk": 2.0}, TypeError, "topk must be an integer, got float"),
    ({"topk": True}, TypeError, "topk must be an integer, got bool"),
    ({"topk": None, "sparsity": 90}, ValueError, r"sparsity must lie in \[0, 1\], got 90"),
    ({"topk": None, "sparsity": -0.1}, ValueError, "sparsity must lie in .* got -0.1"),
    ({"topk": None, "sparsity": math.nan}, ValueError, "sparsity must be finite"),
    ({"topk": None, "mask": lambda: coins(2, 2, 3, 3).float()}, TypeError, "mask must be torch.bool"),
    ({"topk": None, "mask": lambda: coins(3, 3)}, ValueError, r"mask must have shape .*got \(3, 3\)"),
    ({"topk": None, "mask": lambda: coins(2, 3, 3, 3)}, ValueError, r"mask must have shape \(2 or 1, 2 or 1, 3, 3\)"),
    ({"gate": lambda: noise(2, 108, 2, 1)}, ValueError, "gate must have shape"),
    ({"gate": lambda: noise(*Q).float()}, TypeError, "gate must be torch.bfloat16"),
    ({"gate": None}, TypeError, "gate must be a number"),
    ({"scale": math.inf}, ValueError, "scale must be finite"),
    ({"scale": "1"}, TypeError, "scale must be a number, got str"),
)
def test_vsa(changes, error, message):
    assert_refused(layer(), changes, error, message)


@cases(
    ({"block": 32}, ValueError, "block must be 64, 128 or 256, got 32"),
    ({"block": 128}, ValueError, "k's length must be a multiple of block=128"),
    ({"q": lambda: noise(2, 100, 2, 64)}, ValueError, "q's length must be a multiple of block=64"),
    ({"mask": None}, TypeError, "mask must be a tensor"),
    ({"mask": lambda: coins(2, 2, 3, 2)}, ValueError, r"mask must have shape .*got \(2, 2, 3, 2\)"),
    ({"mask": lambda: coins(2, 2, 2, 3).to("meta")}, ValueError, "mask must be on"),
    ({"kv_sizes": [64, 64, 64]}, TypeError, "kv_sizes must be a tensor, got list"),
    ({"kv_sizes": lambda: indices([64, 64])}, ValueError, r"kv_sizes must have shape \(3,\)"),
    ({"kv_sizes": lambda: noise(3)}, TypeError, "kv_sizes must be torch.int32 or torch.int64"),
    ({"kv_sizes": lambda: indices([1, 2, 3]).to("meta")}, ValueError, "kv_sizes must be on"),
)
def test_block_sparse_attention(changes, error, message):
    assert_refused(attention(), changes, error, message)


@cases(
    ({"block": 0}, ValueError, "block must be at least 1"),
    ({"block": 100}, ValueError, "x's length must be a multiple of block=100"),
    ({"x": lambda: noise(2, 64, 2, 0)}, ValueError, "x must be .* with dim > 0"),
    ({"sizes": lambda: indices([[1, 2, 3]])}, ValueError, r"sizes must have shape \(3,\)"),
)
def test_block_mean(changes, error, message):
    assert_refused(mean(), changes, error, message)


@cases(
    ({"k": -1}, ValueError, "k must be at least 0, got -1"),
    ({"k": 1.5}, TypeError, "k must be an integer"),
    ({"scores": lambda: noise(1)[0]}, ValueError, "scores must have at least one axis"),
    ({"scores": lambda: coins(4)}, TypeError, "scores must be .*got torch.bool"),
)
def test_topk_mask(changes, error, message):
    assert_refused(topk(), changes, error, message)


@only("reference")
@pytest.mark.usefixtures("route")
def test_numpy_numbers_lists_and_sizes_are_taken():
    sample = layer(prefix=(5,), gate=0.5, scale=0.25)
    spellings = {"prefix": np.int64(5), "topk": np.int32(2), "gate": np.float32(0.5), "scale": np.float64(0.25)}
    assert_same(sample(grid=torch.Size((3, 4, 9)), tile=[4, 4, 4], **spellings), sample())


@only("cubin", "triton")
@pytest.mark.usefixtures("route")
def test_a_forced_route_gives_all_its_reasons_to_refuse():
    assert_refused(layer(dtype=torch.float32, dim=36), {}, tileway.RouteError, "dtype is float32.*head size is 36")
