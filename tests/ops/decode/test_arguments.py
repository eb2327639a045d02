"""A bad argument raises before any route is chosen, and the message names it."""

import math

import numpy as np
import pytest
import torch

from support.arguments import assert_refused, cases
from support.decode import FP8, assert_same_cache, attention, merging
from support.routes import only
from support.tensors import assert_same, indices, noise

pytestmark = [pytest.mark.usefixtures("route"), only("reference")]


@cases(
    ({"q": None}, TypeError, "q must be a tensor, got NoneType"),
    ({"q": lambda: noise(2, 4, 64)}, ValueError, r"q must be \[batch, seq, heads, dim\]"),
    ({"q": lambda: noise(2, 1, 4, 64, dtype=FP8)}, TypeError, "q must be .*got torch.float8_e4m3fn"),
    ({"q": lambda: noise(2, 1, 5, 64)}, ValueError, "heads.*5"),
    ({"k": lambda: noise(2, 70, 2, 64).half()}, TypeError, "k must be .*got torch.float16"),
    ({"k": lambda: noise(2, 70, 2, 64).to("meta")}, ValueError, "k must be on .* got meta"),
    ({"k": lambda: noise(3, 70, 2, 64)}, ValueError, r"k must .*got .*\(3, 70, 2, 64\)"),
    ({"k": lambda: noise(2, 70, 2, 32)}, ValueError, r"k must .*got .*\(2, 70, 2, 32\)"),
    ({"k": lambda: noise(2, 70, 0, 64), "v": lambda: noise(2, 70, 0, 64)}, ValueError, "heads.*0"),
    ({"v": lambda: noise(2, 71, 2, 64)}, ValueError, r"v must .*got .*\(2, 71, 2, 64\)"),
    ({"v": lambda: noise(2, 70, 2, 64, dtype=FP8)}, TypeError, "v must be .*got torch.float8_e4m3fn"),
    ({"lengths": [70, 9]}, TypeError, "lengths must be a tensor, got list"),
    ({"lengths": lambda: noise(2)}, TypeError, "lengths must be torch.int32 or torch.int64"),
    ({"lengths": lambda: indices([70])}, ValueError, r"lengths must have shape \(2,\)"),
    ({"lengths": lambda: indices([70, 9]).to("meta")}, ValueError, "lengths must be on"),
    ({"starts": lambda: indices([[0], [0]])}, ValueError, r"starts must have shape \(2,\)"),
    ({"page_table": lambda: indices([0, 1])}, ValueError, r"page_table must .*got .*\(2,\)"),
    ({"page_table": lambda: indices([[0]])}, ValueError, r"page_table must .*got .*\(1, 1\)"),
    ({"sinks": lambda: noise(2)}, ValueError, r"sinks must have shape \(4,\)"),
    ({"sinks": 0.0}, TypeError, "sinks must be a tensor, got float"),
    ({"window": 0}, ValueError, "window must be at least 1, got 0"),
    ({"window": 1.0}, TypeError, "window must be an integer, got float"),
    ({"window": True}, TypeError, "window must be an integer, got bool"),
    ({"softcap": 0}, ValueError, "softcap must be .*got 0"),
    ({"softcap": math.inf}, ValueError, "softcap must be finite"),
    ({"scale": math.nan}, ValueError, "scale must be finite"),
    ({"k_scale": lambda: noise(4)}, ValueError, r"k_scale must .*one element or of 2 KV heads, got shape \(4,\)"),
    ({"v_scale": lambda: noise(2, 1)}, ValueError, r"v_scale must .*got shape \(2, 1\)"),
    ({"q_lengths": [1, 1]}, TypeError, "q_lengths must be a tensor, got list"),
    ({"q_lengths": lambda: noise(2)}, TypeError, "q_lengths must be torch.int32 or torch.int64"),
    ({"q_lengths": lambda: indices([1])}, ValueError, r"q_lengths must have shape \(2,\)"),
    ({"k_scale": True}, TypeError, "k_scale must be a number"),
    ({"v_scale": lambda: noise(1).to("meta")}, ValueError, "v_scale must be on"),
    ({"v_scale": [1.0]}, TypeError, "v_scale must be a number"),
)
def test_attention(changes, error, message):
    sample = attention(70, [70, 9], window=1)
    sample()  # the checks must outlive a good call, which is remembered
    assert_refused(sample, changes, error, message)


@cases(
    ({"k_new": None}, ValueError, "together, but k_new is None"),
    ({"v_new": None}, ValueError, "together, but v_new is None"),
    ({"k_new": 1.0}, TypeError, "k_new must be a tensor, got float"),
    ({"k_new": lambda: noise(2, 3, 2, 64, dtype=FP8)}, TypeError, "k_new must be .*got torch.float8_e4m3fn"),
    ({"k_new": lambda: noise(2, 1, 2, 64)}, ValueError, r"k_new must have shape \(2, 3, 2, 64\)"),
    ({"v_new": lambda: noise(2, 3, 4, 64)}, ValueError, r"v_new must have shape \(2, 3, 2, 64\)"),
    ({"v_new": lambda: noise(2, 3, 2, 64).to("meta")}, ValueError, "v_new must be on"),
    ({"k": lambda: noise(1, 70, 2, 64).expand(2, -1, -1, -1)}, ValueError, "k must have memory for each element"),
    ({"v": lambda: noise(2, 1, 2, 64).expand(-1, 70, -1, -1)}, ValueError, "v must have memory for each element"),
)
def test_new_tokens(changes, error, message):
    sample = attention(70, [70, 9], tokens=3, append=True)
    sample()
    assert_refused(sample, changes, error, message)


@pytest.mark.parametrize("name", ["k_new", "v_new"])
def test_a_new_token_that_requires_grad_is_refused_before_the_write(name):
    sample = attention(append=True)
    before = sample.mapped(torch.clone)
    with pytest.raises(RuntimeError, match=f"{name} requires grad"):
        sample(**{name: sample.inputs[name].requires_grad_()})
    assert_same_cache(sample, before)


@cases(
    ({"outs": lambda: [noise(2, 3, 2, 64)]}, TypeError, "outs must be a tensor, got list"),
    ({"outs": lambda: noise(2, 3, 2, 64)}, ValueError, r"outs must .*got .*\(2, 3, 2, 64\)"),
    ({"lses": lambda: noise(2, 2, 3, 2).float()}, ValueError, r"lses must have shape \(3, 2, 3, 2\)"),
    ({"lses": lambda: noise(3, 2, 3, 2).long()}, TypeError, "lses must be torch.*got torch.int64"),
    ({"sinks": lambda: noise(3)}, ValueError, r"sinks must have shape \(2,\)"),
)
def test_merge(changes, error, message):
    sample = merging()
    sample()
    assert_refused(sample, changes, error, message)


def test_numpy_numbers_will_do():
    sample = attention()
    expected = sample(window=32, scale=0.25, softcap=4, v_scale=2)
    assert_same(sample(window=np.int64(32), scale=np.float32(0.25), softcap=np.int32(4), v_scale=np.half(2)), expected)


@cases(
    ({"v": lambda: noise(2, 9, 2, 64)}, ValueError, r"v must have shape \(2, 70, 2, 64\)"),
    ({"out": lambda: noise(1, 1, 4, 64)}, ValueError, r"out must have shape \(2, 1, 4, 64\)"),
    ({"lse": lambda: noise(1, 1, 4).float()}, ValueError, r"lse must have shape \(2, 1, 4\)"),
    ({"lse": lambda: noise(2, 1, 8).float()[..., ::2]}, ValueError, "lse must be contiguous"),
)
def test_the_operator_checks_its_tensors_too(changes, error, message):
    tensors = attention().inputs | {"out": noise(2, 1, 4, 64), "lse": None}
    tensors |= {name: draw() for name, draw in changes.items()}
    with pytest.raises(error, match=message):
        torch.ops.tileway.decode_attention(*tensors.values(), *[None] * 8, 1.0, 1.0, 1.0, "")
