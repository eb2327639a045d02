"""Views are read in place, however large their tensor, and a NaN stays where it is."""

import pytest
import torch

from support.routes import only
from support.tensors import assert_same, far_apart, spaced
from support.vdn_branch import assert_within_limits, flat, prompt
from tileway.measure.accuracy import relative_error
from tileway.measure.families.vdn_branch.shapes import CONVS
from tileway.measure.families.vdn_branch.smoke import OUT_LIMIT

pytestmark = pytest.mark.usefixtures("route")
routes = only("triton", "reference")
ACTIVATIONS = ("q", "k", "v", "gate")
HEAD_AXES = {"dtext_state": 1}


def assert_agree(results, expected):
    """Other strides may order a sum differently, and so turn the last bit of some values."""
    for name, x in expected.items():
        assert results[name].is_contiguous(), name
        assert relative_error(results[name], x) <= torch.finfo(torch.bfloat16).eps / 4, name


@routes
@pytest.mark.heavy
def test_a_fused_projection_after_a_prompt_and_strided_weights():
    sample = flat((5, 3, 5), batch=2, heads=2, radius=0)
    fused = torch.stack([sample.inputs[name] for name in ACTIVATIONS], 2)
    fused = torch.cat([torch.full_like(fused[:, :7], torch.nan), fused], 1)[:, 7:]
    weights = {name: spaced(sample.inputs[name]) for name in (*CONVS, "norm_weight")}
    strided = sample.given(**dict(zip(ACTIVATIONS, fused.unbind(2), strict=True)), **weights)
    assert_agree(strided.results(), sample.results())


@routes
@pytest.mark.heavy
def test_nan_stays_in_its_sample_and_head():
    sample = flat((5, 3, 5), batch=2, heads=2, radius=0)
    clean, dim = sample.results(), sample.inputs["q"].shape[3]
    for name in (*ACTIVATIONS, "beta"):
        sample.inputs[name][1, 17, 0], sample.inputs[name][1, 40, 0] = torch.nan, torch.inf
    sample.inputs["alpha"][1, 2, 0, 3] = sample.inputs["text_state"][1, 0, 5, 2] = torch.nan
    results = sample.results()
    assert results["out"].isnan().any()
    for name in ("out", "dq", "dk", "dv", "dgate", "dbeta", "dalpha", "dtext_state"):
        got, expected = (each[name].movedim(HEAD_AXES.get(name, 2), 1) for each in (results, clean))
        assert_same((got[0], got[1, 1]), (expected[0], expected[1, 1]))
    for name in CONVS:  # shared by the samples, but not by the heads
        assert_same(results[f"d{name}"][dim:], clean[f"d{name}"][dim:])


@routes
def test_nan_in_a_prompt_stays_in_its_sample_and_head():
    sample = prompt()
    clean = sample()
    sample.inputs["k"][1, 3, 0] = torch.nan
    state = sample()
    assert state[1, 0].isnan().any()
    assert_same((state[0], state[1, 1]), (clean[0], clean[1, 1]))


@only("triton")
def test_a_matrix_that_is_not_positive_definite_gives_nan_in_its_head_alone():
    sample = prompt()
    clean = sample()
    sample.inputs["beta"][1, :, 0] = -5
    state = sample()
    assert state[1, 0].isnan().any()
    assert_same((state[0], state[1, 1]), (clean[0], clean[1, 1]))


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@only("triton")
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "seq", "heads"])
def test_views_of_one_tensor_of_more_than_2_31_elements(axis):
    # No anchors, or the far end of the sequence would not be read.
    sample = flat((4, 3, 5), batch=3, heads=3, radius=0, anchors="none")
    far = far_apart(torch.stack([sample.inputs[name].movedim(axis, 0) for name in ACTIVATIONS], 1), 0)
    views = {name: x.movedim(0, axis) for name, x in zip(ACTIVATIONS, far.unbind(1), strict=True)}
    assert_agree(sample.given(**views).results(), sample.results())


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@only("triton")
def test_an_output_of_more_than_2_31_elements():
    """The inputs are one sample, expanded: only what the kernels write is large."""
    sample = flat((4, 24, 42), heads=4, radius=0, anchors="none")
    assert_within_limits(sample)
    expected = sample()
    batch = 2**31 // expected.numel() + 2
    shared = (*CONVS, "norm_weight")
    out = sample(**{name: x.expand(batch, *x.shape[1:]) for name, x in sample.inputs.items() if name not in shared})
    assert relative_error(out[-1:], expected) <= OUT_LIMIT
