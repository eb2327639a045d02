"""A bad argument raises before any route is chosen, and the message names it."""

import math

import pytest

from support.arguments import assert_refused, cases
from support.draft import attention, markov
from support.routes import only
from support.tensors import indices, noise

pytestmark = [pytest.mark.usefixtures("route"), only("reference")]


@cases(
    ({"q": None}, TypeError, "q must be a tensor, got NoneType"),
    ({"q": lambda: noise(2, 16, 512)}, ValueError, r"q must .*got .*\(2, 16, 512\)"),
    ({"ring": lambda: noise(4, 128, 256)}, ValueError, r"ring must .*got .*\(4, 128, 256\)"),
    ({"ring": lambda: noise(128, 512)}, ValueError, r"ring must .*got .*\(128, 512\)"),
    ({"ring": lambda: noise(4, 128, 512).half()}, TypeError, "ring must be torch.bfloat16, got torch.float16"),
    ({"positions": lambda: indices([[0] * 128])}, ValueError, r"positions must have shape \(4, 128\)"),
    ({"positions": lambda: noise(4, 128)}, TypeError, "positions must be torch.int32 or torch.int64"),
    ({"slots": [0, 1]}, TypeError, "slots must be a tensor, got list"),
    ({"lo": lambda: indices([0])}, ValueError, r"lo must have shape \(2,\)"),
    ({"last": lambda: indices([0, 0]).to("meta")}, ValueError, "last must be on .* got meta"),
    ({"block": lambda: noise(2, 4, 512)}, ValueError, r"block must have shape \(2, 5, 512\)"),
    ({"sinks": lambda: noise(8).float()}, ValueError, r"sinks must have shape \(16,\)"),
    ({"sinks": None}, TypeError, "sinks must be a tensor, got NoneType"),
    ({"scale": math.inf}, ValueError, "scale must be finite"),
    ({"scale": [0.1]}, TypeError, "scale must be a number, got list"),
)
def test_attention(changes, error, message):
    sample = attention()
    sample()  # the checks must outlive a good call, which is remembered
    assert_refused(sample, changes, error, message)


@cases(
    ({"base": lambda: noise(3, 333)}, TypeError, "base must be torch.float32.*got torch.bfloat16"),
    ({"base": lambda: noise(333).float()}, ValueError, r"base must .*got .*\(333,\)"),
    ({"prev": lambda: indices([0, 1])}, ValueError, r"prev must have shape \(3,\)"),
    ({"prev": lambda: noise(3)}, TypeError, "prev must be torch.int32 or torch.int64"),
    ({"embed": lambda: noise(256)}, ValueError, r"embed must .*got .*\(256,\)"),
    ({"weight": lambda: noise(333, 256).to("meta")}, ValueError, "weight must be on .* got meta"),
    ({"weight": lambda: noise(334, 256)}, ValueError, r"weight must have shape \(333, 256\)"),
    ({"weight": lambda: noise(333, 256).half()}, TypeError, "weight must be torch.bfloat16, got torch.float16"),
)
def test_markov_logits(changes, error, message):
    sample = markov()
    sample()
    assert_refused(sample, changes, error, message)
