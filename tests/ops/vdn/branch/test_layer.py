"""`linear_branch` and `text_state` against float64, forward and backward."""

import pytest
import torch

from support.routes import only
from support.tensors import assert_same, coins
from support.vdn_branch import assert_within_limits, bare, flat, prompt
from tileway.measure.accuracy import against_limits, assert_accurate, relative_error
from tileway.measure.families.vdn_branch.peers import staged_chain
from tileway.measure.families.vdn_branch.shapes import CONVS, with_convs
from tileway.measure.families.vdn_branch.smoke import BARE, OUT_LIMIT
from tileway.ops.vdn.branch.interface import RULES

pytestmark = pytest.mark.usefixtures("route")
routes = only("triton", "reference")

CALLS = {
    "two samples and heads": {"batch": 2, "heads": 2, "grid": (6, 3, 5)},
    "the model's window, with a short last chunk": {"grid": (18, 2, 3), "chunk": 5},
    "no anchors, with a short last chunk": {"anchors": "none"},
    "one frame": {"grid": (1, 3, 5), "anchors": "none"},
    "two frames": {"grid": (2, 3, 5), "anchors": "none", "chunk": 1, "radius": 0},
    "one frame between the anchors": {"grid": (3, 3, 5)},
    "one token a frame": {"grid": (7, 1, 1)},
    "chunk 0": {"chunk": 0},
    "radius 0": {"chunk": 3, "radius": 0},
    "chunk 0 and radius 0": {"chunk": 0, "radius": 0},
    "a window beyond the video": {"chunk": 2**70, "radius": 2**70},
    "no bridge": {"bridge": "none"},
    "no convs": {"without": CONVS},
    "a conv for k alone": {"without": CONVS[2:]},
    "no text state": {"without": ["text_state"]},
    "a large eps": {"eps": 0.5},
    **{rule: {"rule": rule} for rule in RULES[1:]},
}


def with_identical_keys(sample):
    return sample.given(k=sample.inputs["k"][:, :1].expand_as(sample.inputs["k"]).contiguous())


@routes
@pytest.mark.heavy
@pytest.mark.parametrize("name", CALLS)
def test_outputs_and_gradients(name):
    assert_within_limits(flat(**CALLS[name]))


@only("triton")
@pytest.mark.parametrize("convs", [CONVS, CONVS[:2]], ids=["no convs", "a conv for v alone"])
def test_a_call_that_the_interpreter_can_afford(convs):
    assert_within_limits(flat((4, 2, 3), without=convs, radius=0))


@only("reference")
@pytest.mark.parametrize("name", CALLS)
def test_the_reference_is_exact_in_float64(name):
    sample = flat(**CALLS[name], dim=6).mapped(torch.Tensor.double)
    limits = dict.fromkeys(["out", *(f"d{each}" for each in sample.inputs)], 1e-10)
    assert_accurate(against_limits(sample, sample.wrapped(lambda _: sample.plain), sample.inputs, limits))


@routes
@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "change"),
    [
        pytest.param("alpha", lambda x: x * 1e-4, id="alpha near 0"),
        pytest.param("alpha", lambda x: 1 - x * 1e-4, id="alpha near 1"),
        pytest.param("alpha", torch.ones_like, id="alpha 1"),
        pytest.param("alpha", torch.zeros_like, id="alpha 0"),
        pytest.param("alpha", lambda x: x * coins(*x.shape, chance=0.8), id="some alpha 0"),
        pytest.param("beta", torch.zeros_like, id="beta 0"),
        pytest.param("q", lambda x: x * 32, id="large q"),
        pytest.param("k", lambda x: x * 32, id="large k"),
        pytest.param("v", lambda x: x * 32, id="large v"),
    ],
)
def test_extreme_values(name, change):
    sample = flat()
    assert_within_limits(sample.given(**{name: change(sample.inputs[name])}))


@routes
def test_identical_keys():
    assert_within_limits(with_identical_keys(bare((5, 8, 9), radius=0)))


@routes
@pytest.mark.heavy
@pytest.mark.parametrize("dim", [16, 256])
def test_the_smallest_and_the_largest_head(dim):
    assert_within_limits(flat(dim=dim, heads=2))


@routes
@pytest.mark.heavy
def test_float16():
    assert_within_limits(flat((5, 3, 5), dim=BARE.head_dim, dtype=torch.float16, radius=0))


@routes
@pytest.mark.parametrize("frames", [1, 2])
def test_a_video_of_anchors_alone_gives_zeros(frames):
    sample = flat((frames, 3, 5))
    zeros = {f"d{name}": torch.zeros_like(x) for name, x in sample.inputs.items()}
    assert_same(sample.results(), zeros | {"out": zeros["dq"]})


@routes
@pytest.mark.heavy
@pytest.mark.usefixtures("deterministic")
def test_anchor_frames_are_never_read_and_get_zeros():
    sample = flat((5, 3, 5), radius=0)
    expected = sample.results()
    for name in ("q", "k", "v", "alpha", "beta", "gate"):
        sample.inputs[name].unflatten(1, (5, -1))[:, ::4] = torch.nan
    assert_same(sample.results(), expected)
    for name in ("out", "dq", "dk", "dv", "dalpha", "dbeta", "dgate"):
        assert not expected[name].unflatten(1, (5, -1))[:, ::4].any()


@only("reference")
@pytest.mark.parametrize("anchors", ["rows", "columns"])
def test_other_anchors_drop_no_frame(anchors):
    sample = flat()
    assert_same(sample(anchors=anchors), sample(anchors="none"))


@routes
@pytest.mark.heavy
def test_the_chain_of_public_stages_agrees():
    sample = flat(heads=2)
    assert relative_error(sample(), with_convs(staged_chain, **sample.inputs, **sample.options)) <= OUT_LIMIT


@routes
@pytest.mark.parametrize(("tokens", "rule"), [(1, RULES[0]), (300, RULES[0]), *((37, rule) for rule in RULES)])
def test_text_state(tokens, rule):
    assert_within_limits(prompt(tokens, batch=1, rule=rule))


@routes
@pytest.mark.parametrize("rule", RULES)
def test_an_empty_prompt_writes_nothing(rule):
    sample = prompt(0, rule=rule)
    results, dim = sample.results(), sample.inputs["k"].shape[3]
    assert_same(results["out"].cpu(), torch.zeros(2, 2, dim, dim))
    assert results["dk"].shape == sample.inputs["k"].shape


@pytest.mark.gpu
@only("triton")
def test_frames_of_the_models_size():
    assert_within_limits(flat((18, 24, 42), heads=2, chunk=5))


@pytest.mark.gpu
@only("triton")
def test_identical_keys_in_frames_of_the_models_size():
    assert_within_limits(with_identical_keys(flat((7, 24, 42), without=CONVS[:2])))
