"""`gather_linear_state`."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from support.launches import captured
from support.routes import only
from support.tensors import assert_same, far_apart
from support.vdn_stages import assert_rounded_once, gather

pytestmark = [pytest.mark.usefixtures("route", "deterministic"), only("triton", "reference")]


def assert_right(sample, atol=1e-5):
    out = sample()
    assert out.dtype == torch.float32
    torch.testing.assert_close(out.double(), sample.truth(), rtol=1e-5, atol=atol)


def any_bounds(frames):
    reaches = torch.randint(frames, (frames, 2)).tolist()
    return [(t - back, t + ahead) for t, (back, ahead) in enumerate(reaches)]


@pytest.mark.parametrize("bridge", ["alpha", "none"])
@pytest.mark.parametrize("has_text", [True, False])
def test_both_bridges_with_and_without_a_text_state(bridge, has_text):
    assert_right(gather(11, chunk=3, has_text=has_text).given(bridge=bridge))


@pytest.mark.parametrize(("frames", "chunk", "radius"), [(1, 5, 1), (2, 0, 0), (6, 0, 2), (7, 5, 0), (4, 1, 10**30)])
def test_short_videos_and_other_windows(frames, chunk, radius):
    assert_right(gather(frames, 1, chunk=chunk, radius=radius))


def test_each_call_follows_its_own_bounds():
    sample = gather(6, 1)
    for _ in range(3):
        assert_right(sample.given(bounds=any_bounds(6)))
    assert_same(sample(bounds=tuple(list(pair) for pair in np.array(sample.options["bounds"]))), sample())


@pytest.mark.parametrize("dim", [16, 256])
def test_other_head_sizes(dim):
    assert_right(gather(3, 1, dim, chunk=0, radius=0))


def test_a_result_in_bf16_is_rounded_once():
    sample = gather(5, 1, 128).wrapped(lambda function: partial(function, out_dtype=torch.bfloat16))
    assert sample().dtype == torch.bfloat16
    assert_rounded_once(sample)


def test_a_decay_of_zero_counts_as_1e_12_and_spoils_no_other_product():
    sample = gather(9, 1, has_text=False)
    sample.inputs["suffix"].zero_()  # With one term, even the smallest results are judged by their own size.
    sample.inputs["alpha"][2:4], sample.inputs["alpha"][6, :, ::2] = 0, -1
    assert_right(sample, atol=0)


@pytest.mark.heavy
def test_a_long_product_of_decays_near_one():
    frames = 1500
    sample = gather(frames, 1).given(bounds=[(t, t or frames) for t in range(frames)])
    sample.inputs["alpha"].copy_(1 - torch.arange(32) * 2.0**-21)
    assert_right(sample, atol=1e-6)


def test_states_that_no_frame_reads_may_hold_nan():
    sample = gather(11, 1, chunk=3)
    expected = sample()
    for frame in range(11):
        if frame not in (2, 5):
            sample.inputs["prefix"][frame] = math.nan
        if frame not in (6, 9):
            sample.inputs["suffix"][frame] = math.nan
    assert_same(sample(), expected)


@pytest.mark.usefixtures("compiler")
@pytest.mark.parametrize("dynamic", [None, True])
def test_a_compiled_call_follows_its_bounds(dynamic):
    sample = gather(4, 1)
    compiled = torch.compile(sample.function, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for bounds in (sample.options["bounds"], any_bounds(4), any_bounds(4)):
        assert_same(compiled(**sample.inputs, bounds=bounds), sample(bounds=bounds))


@pytest.mark.gpu
def test_bounds_that_are_first_seen_during_a_capture():
    sample, bounds = gather(13), [any_bounds(13), any_bounds(13)]
    each = iter(bounds)
    graph, out = captured(lambda: sample(bounds=next(each)))
    sample.overwrite(gather(13))
    graph.replay()
    assert_same(out, sample(bounds=bounds[1]))


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize("name", ["prefix", "suffix", "alpha"])
def test_offsets_beyond_2_31_elements(name):
    sample = gather(3, 3, chunk=0, radius=0)
    assert_same(sample(**{name: far_apart(sample.inputs[name], 1)}), sample())
