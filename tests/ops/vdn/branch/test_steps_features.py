"""Triton's `features` and `features_backward`, against the reference steps in float64."""

import math

import pytest
import torch

from support.routes import heavy, only
from support.tensors import assert_same, far_apart, laid_out, noise
from tileway.measure.accuracy import against_truth, assert_accurate
from tileway.ops.vdn.branch.interface import Conv
from tileway.ops.vdn.branch.routes import LINEAR_BRANCH

pytestmark = only("triton")

LIMIT = 0.01


def draw(grid, batch=1, heads=1, dim=128, dtype=torch.bfloat16):
    """x, the gradient of its features, and a convolution whose two weights differ in type."""
    x, d = (noise(batch, math.prod(grid), heads, dim, dtype=dtype) for _ in range(2))
    return x, d, Conv(noise(heads * dim, 5, 5, times=0.2), noise(5, heads * dim, dtype=torch.float32, times=0.5).T)


def results(route, x, d, conv, grid, l2norm):
    padded = x.new_full((len(x), x.shape[1] + 2, *x.shape[2:]), math.nan)
    out = LINEAR_BRANCH.steps(route, x.device).features(x, conv, grid, l2norm)
    d_conv = LINEAR_BRANCH.steps(route, x.device).features_backward(d.clone(), x, conv, grid, l2norm, padded[:, 1:-1])
    assert padded[:, [0, -1]].isnan().all()
    return {"out": out, "dx": padded[:, 1:-1], **(d_conv._asdict() if conv else {})}


def deviations(route, x, d, *rest):
    ours, truths = results(route, x, d, *rest), results("reference", x.double(), d.double(), *rest)
    assert all(result.is_contiguous() for name, result in ours.items() if name != "dx")
    return [against_truth(name, ours[name], truth, LIMIT) for name, truth in truths.items()]


@pytest.mark.parametrize(
    ("grid", "batch", "heads", "l2norm"),
    [((3, 5, 7), 1, 1, True), ((1, 1, 1), 2, 2, False), heavy((131, 9, 14), 2, 3, True)],
)
def test_convolved_features(route, grid, batch, heads, l2norm):
    x, d, conv = draw(grid, batch, heads)
    assert_accurate(deviations(route, laid_out(x, "fused"), d, conv, grid, l2norm))


def test_runs_of_frames_join(route, monkeypatch):
    from tileway.kernels_triton.vdn import schedules

    for name in ("FEATURES", "ACTIVATION_BACKWARD", "CONV_BACKWARD"):
        monkeypatch.setattr(schedules, name, getattr(schedules, name)._replace(frames=3))
    assert_accurate(deviations(route, *draw((7, 2, 3)), (7, 2, 3), True))


@pytest.mark.parametrize(("l2norm", "layout"), [(True, "cropped"), (False, "strided_dim")])
def test_features_without_a_convolution(route, l2norm, layout):
    x, d, _ = draw((1, 1, 37), 2, 3)
    assert_accurate(deviations(route, laid_out(x * 16, layout), d, None, (1, 1, 37), l2norm))


@pytest.mark.parametrize("size", [0, 5e-8])
@pytest.mark.parametrize("is_convolved", [False, True])
def test_rows_under_the_floor_of_the_norm(route, size, is_convolved):
    x, d, conv = draw((2, 3, 3))
    assert_accurate(deviations(route, x * size, d, conv if is_convolved else None, (2, 3, 3), True))


def test_fp16_rows_of_zeros_overflow_nothing_on_the_way(route):
    """The gradient before the activation is beyond fp16, and the small taps bring it back."""
    x, d, conv = draw((2, 3, 3), heads=2, dim=16, dtype=torch.float16)
    x[:, :, 0] = 0
    conv.temporal[:16] *= 1e-3
    assert_accurate(deviations(route, x, d, conv, (2, 3, 3), True))


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
def test_offsets_beyond_32_bits(route):
    x, d, conv = draw((3, 5, 7), heads=2)
    far = far_apart(x, 1)
    for each in (conv, None):
        assert_same(results(route, far, d, each, (3, 5, 7), True), results(route, x, d, each, (3, 5, 7), True))
