"""What the QAT kernels do differently from chip to chip, and their own rounding of the weights."""

import pytest
import torch
import triton
import triton.language as tl

from support.routes import DEVICE
from support.tensors import assert_same, noise
from tileway.kernels_triton.qat import nvfp4
from tileway.kernels_triton.qat import qat_schedules as schedules
from tileway.measure.accuracy import relative_error
from tileway.ops.qat import reference
from tileway.ops.qat import triton as route
from tileway.ops.qat.interface import Settings


@triton.jit
def _round_groups(source, target):
    at = tl.arange(0, 256)[:, None] * 16 + tl.arange(0, 16)[None, :]
    weights = tl.load(source + at)
    tl.store(target + at, nvfp4.quantize_weights(weights, nvfp4.weight_scale(tl.max(weights, 1))[:, None]))


def test_weights_round_as_the_definition_does():
    torch.manual_seed(0)
    weights = (torch.rand(256, 16) * torch.logspace(-4, 0, 256)[:, None]).to(DEVICE)
    weights[0], weights[-1, :2] = 0, 1
    rounded = torch.empty_like(weights)
    _round_groups[(1,)](weights, rounded)
    assert_same(rounded, reference.quantize(weights))


def test_sm100_launches_as_fastvideo_does():
    assert (schedules.dq(10, 128, True), schedules.dkdv(10, 128, True)) == ((64, 128, 4, 2), (64, 128, 8, 3))
    assert (schedules.dq(10, 128, False), schedules.dkdv(10, 128, False)) == ((64, 64, 8, 2), (64, 64, 8, 3))


@pytest.mark.parametrize(
    ("major", "dim", "settings"),
    [
        (8, 256, Settings(False, 0.1, 128, "row_max")),
        (9, 16, Settings(True, -0.25, 32, "normalized")),
        (10, 32, Settings(True, 0.125, 64, "row_max")),
    ],
)
def test_each_chips_schedule_is_right(monkeypatch, major, dim, settings):
    monkeypatch.setattr(route, "major_of", lambda _: major)
    torch.manual_seed(0)
    *qkv, d_out = (noise(1, 150, 1, dim) for _ in range(4))
    ours, truth = (
        (*attended, *steps.attend_backward(d_out, qkv, *attended[1:], settings))
        for steps in (route, reference)
        for attended in [steps.attend(qkv, settings, True)]
    )
    limits = {"out": 8e-3, "high_precision": 8e-3, "lse": 1e-6, "row_max": 1e-6, "dq": 8e-3, "dk": 8e-3, "dv": 4e-2}
    errors = dict(zip(limits, map(relative_error, ours, truth), strict=True))
    assert {name: error for name, error in errors.items() if error > limits[name]} == {}
