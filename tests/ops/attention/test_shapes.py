"""Large calls are right at both ends, and keys and values are read in place."""

from dataclasses import replace

import pytest
import torch

import tileway
from support.attention import behind, dense, masked
from support.memory import peak_bytes
from support.routes import fast_routes
from support.tensors import COPIED, LAYOUTS, assert_same, coins, far_apart

pytestmark = pytest.mark.usefixtures("route")


def narrowed(sample, part):
    """The same call, of whose result only `part` is judged."""
    function, plain = sample.function, sample.plain
    return replace(sample, function=lambda **x: part(function(**x)), plain=lambda **x: part(plain(**x)))


@pytest.mark.gpu
@fast_routes
@pytest.mark.parametrize(("axis", "shape"), [(0, (66_000, 1, 1)), (2, (1, 66_000, 33_000))], ids=["batch", "heads"])
def test_66_000_samples_or_heads(axis, shape):
    sample = masked(3, 9, batch=shape[0], heads=shape[1:])
    sample.assert_accurate()
    for start in (0, 66_000 - 8):
        narrowed(sample, lambda out, start=start: out.narrow(axis, start, 8)).assert_accurate()


@pytest.mark.gpu
@fast_routes
def test_70_000_keys():
    sample = dense(130, 70_000, heads=(2, 1), dim=128)
    sample.assert_accurate()
    key_mask = coins(2, 70_000, chance=0.9)
    key_mask[0, :40_000], key_mask[1, 30_000:] = False, False
    behind(key_mask, sample).assert_accurate()


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@fast_routes
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "seq", "heads"])
def test_views_of_one_tensor_of_more_than_2_31_elements(axis):
    # With three samples and heads every stride fits 32 bits, and only its product with an index does not.
    sample = masked(150, 150, batch=3, heads=(3, 3))
    far = far_apart(torch.stack([x.movedim(axis, 0) for x in sample.inputs.values()], dim=1), 0)
    views = {name: x.movedim(0, axis) for name, x in zip(sample.inputs, far.unbind(1), strict=True)}
    for precision in ("full", "int8"):
        assert_same(sample(**views, precision=precision), sample(precision=precision))


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@fast_routes
@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "keys"])
def test_a_mask_that_spans_more_than_2_31_elements(axis):
    sample = masked(batch=3)
    assert_same(sample(key_mask=far_apart(sample.options["key_mask"], axis)), sample())


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@fast_routes
def test_a_result_of_more_than_2_31_elements_is_right_at_the_far_end():
    one = masked(256, 70, batch=1, heads=(4, 2), dim=128)
    batch = 2**31 // one.inputs["q"].numel() + 2

    def last_of_many(key_mask, **inputs):
        return tileway.attention(*(x.expand(batch, -1, -1, -1) for x in inputs.values()), key_mask=key_mask)[-1:]

    replace(one, function=last_of_many).assert_accurate()


@pytest.mark.gpu
@fast_routes
def test_grouped_and_masked_keys_and_values_are_not_copied():
    sample = masked(64, 32_768, batch=1, dim=128).mapped(LAYOUTS["fused"])
    sample()
    assert peak_bytes(sample) <= sample.inputs["k"].nbytes / 4


@fast_routes
@pytest.mark.parametrize("layout", LAYOUTS)
def test_explain_names_each_copy(layout):
    sample = masked().mapped(LAYOUTS[layout])
    notes = tileway.explain(sample.function, **sample.inputs, **sample.options).notes
    copies = [note.partition(":")[0] for note in notes if "copied" in note]
    assert copies == [f"{name} is copied" for name in "qkv" if layout in COPIED]
