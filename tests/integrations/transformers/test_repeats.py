"""The later layers of a step run the first one's plan, unless anything about their call differs."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import tileway
from support.routes import DEVICE, HAS_GPU
from support.tensors import noise
from tileway.integrations.transformers import decode, repeats
from tileway.ops.decode import ops

DTYPE = torch.bfloat16 if HAS_GPU else torch.float32
MASKS = {
    "none": lambda: None,
    "holes": lambda: torch.tensor([[1, 1, 1, 1, 1], [0, 1, 0, 1, 1]], device=DEVICE).bool()[:, None, None],
}
masks = pytest.mark.parametrize("make_mask", MASKS.values(), ids=MASKS)


@pytest.fixture(autouse=True)
def judged():
    """Counts the calls that go through the public function."""
    repeats._firsts.clear()
    with patch.object(ops, "call_decode", wraps=ops.call_decode) as spy:
        yield spy


def operands(**changes):
    q, k, v = (noise(2, heads, tokens, 64, dtype=DTYPE) for heads, tokens in ((4, 1), (2, 5), (2, 5)))
    return {"q": q, "k": k, "v": v, "sinks": None, "softcap": None, "scale": None} | changes


def assert_as_alone(layer, mask, call):
    """A module without a layer's number shares nothing."""
    out, alone = (decode.attend(SimpleNamespace(layer_idx=each), mask=mask, **call) for each in (layer, None))
    torch.testing.assert_close(out, alone, rtol=0, atol=0)


@masks
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_only_the_first_layer_of_each_step_is_judged(make_mask, mode, judged):
    with mode():
        mask, layers = make_mask(), [0, 1, 2, 0, 1, 2]
        for layer in layers:
            assert_as_alone(layer, mask, operands())
    assert judged.call_count == len(layers) + 2


CHANGES = {
    "scale": lambda: {"scale": 0.5},
    "softcap": lambda: {"softcap": 1.0},
    "sinks": lambda: {"sinks": noise(4, dtype=DTYPE)},
    "heads": lambda: {"q": noise(2, 6, 1, 64, dtype=DTYPE)},
    "strides": lambda: {"v": noise(2, 2, 5, 128, dtype=DTYPE)[..., :64]},
    "alignment": lambda: {"q": noise(513, dtype=DTYPE)[1:].view(2, 4, 1, 64)},
    "dtype": lambda: {name: operands()[name].half() for name in "qkv"},
}


@masks
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_layer_that_differs_is_judged_and_the_next_like_the_first_is_not(make_mask, change, judged):
    mask = make_mask()
    for layer, call in enumerate([operands(), operands(**change()), operands()]):
        assert_as_alone(layer, mask, call)
    assert judged.call_count == 3 + 2


def test_a_mask_that_is_rewritten_between_two_layers_counts():
    mask = MASKS["holes"]()
    assert_as_alone(0, mask, operands())
    mask[0, ..., 0] = False
    assert_as_alone(1, mask, operands())


def test_a_layer_that_trains_is_left_to_sdpa():
    assert_as_alone(0, None, operands())
    call = operands(q=operands()["q"].requires_grad_())
    assert decode.attend(SimpleNamespace(layer_idx=1), mask=None, **call) is None


def test_autocast_casts_in_every_layer():
    with torch.autocast(DEVICE.type, torch.float16):
        for layer in range(2):
            assert_as_alone(layer, None, operands())


def test_an_override_reaches_a_later_layer(judged):
    assert_as_alone(0, None, operands())
    with tileway.use_route("reference"):
        assert_as_alone(1, None, operands())
    assert judged.call_count == 4


def test_nothing_outlives_the_mask():
    mask = MASKS["holes"]()
    assert_as_alone(0, mask, operands())
    assert len(repeats._firsts) == 1
    del mask
    assert not repeats._firsts
