"""A bad argument raises before any route is chosen, and the message names it."""

import math

import numpy as np
import pytest
import torch

from support.arguments import assert_refused, cases
from support.qat import attention, quantization
from support.routes import only
from support.tensors import assert_same, noise

Q = (1, 70, 2, 128)


@cases(
    ({"q": None}, TypeError, "q must be a tensor, got NoneType"),
    ({"q": lambda: noise(*Q[1:])}, ValueError, r"q must be \[batch, seq, heads, dim\]"),
    ({"q": lambda: noise(*Q).int()}, TypeError, "q must be torch.bfloat16 or .*got torch.int32"),
    ({"k": lambda: noise(*Q).half()}, TypeError, "k must be torch.bfloat16, got torch.float16"),
    ({"k": lambda: noise(*Q).to("meta")}, ValueError, "k must be on .* got meta"),
    ({"k": lambda: noise(1, 70, 1, 128)}, ValueError, r"k must have shape .*got \(1, 70, 1, 128\)"),
    ({"v": lambda: noise(1, 71, 2, 128)}, ValueError, "v must have shape .*k's shape"),
    ({"q": lambda: noise(1, 9, 2, 128), "causal": True}, ValueError, "causal needs .* equal length, got 9 and 70"),
    ({"causal": "no"}, TypeError, "causal must be True or False, got str"),
    ({"scale": math.inf}, ValueError, "scale must be finite"),
    ({"scale": "0.1"}, TypeError, "scale must be a number, got str"),
    ({"kv_tile": 16}, ValueError, "kv_tile must be 32, 64 or 128, got 16"),
    ({"kv_tile": 0}, ValueError, "kv_tile must be 32, 64 or 128, got 0"),
    ({"kv_tile": 128.0}, TypeError, "kv_tile must be an integer, got float"),
    ({"dv": "normalised"}, ValueError, "dv must be 'row_max' or 'normalized', got 'normalised'"),
    ({"dv": None}, TypeError, "dv must be 'row_max' or 'normalized', got NoneType"),
)
def test_attention(changes, error, message):
    assert_refused(attention(), changes, error, message)


@cases(
    ({"x": [1.0]}, TypeError, "x must be a tensor, got list"),
    ({"x": lambda: noise(16).long()}, TypeError, "x must be torch.bfloat16 or .*got torch.int64"),
    ({"x": lambda: noise(16).to_sparse()}, TypeError, "x must be a dense tensor"),
    ({"x": lambda: torch.tensor(1.0)}, ValueError, "x must have at least one axis"),
)
def test_quantization(changes, error, message):
    assert_refused(quantization(16), changes, error, message)


@only("reference")
@pytest.mark.usefixtures("route")
def test_numpy_numbers_will_do():
    sample = attention()
    assert_same(sample(kv_tile=np.int64(32), scale=np.float32(0.25)), sample(kv_tile=32, scale=0.25))
