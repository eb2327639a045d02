"""Triton's `transitions` and its backward, against the reference in float64."""

import pytest
import torch
from torch.nn.functional import normalize, silu

from support.routes import DEVICE
from tileway.measure.accuracy import against_truth, assert_accurate
from tileway.ops.vdn.branch.interface import RULES, Transitions
from tileway.ops.vdn.branch.routes import LINEAR_BRANCH

pytest.importorskip("triton")

# The layer's limits are 1.5% and 3%. A step may take a third of them.
LIMITS = {"carry": 0.005, "write": 0.005, "dk": 0.01, "dv": 0.01, "d_beta": 0.01}


def draw(batch, frames, tokens, heads, dim, dtype=torch.bfloat16):
    """k and v are slices of one tensor."""
    features = silu(torch.randn(batch, frames * tokens, 2, heads, dim, device=DEVICE))
    features[:, :, 0] = normalize(features[:, :, 0], dim=-1)
    d = Transitions(*torch.randn(2, batch, frames, heads, dim, dim, device=DEVICE))
    return *features.to(dtype).unbind(2), torch.rand(batch, frames * tokens, heads, device=DEVICE), d


def both_passes(route, k, v, beta, d, rule="vdn_solve"):
    result = LINEAR_BRANCH.steps(route, DEVICE).transitions(k, v, beta, d.carry.shape[1], rule)
    d_beta = beta.new_zeros(len(beta), beta.shape[1] + 2, beta.shape[2])[:, 1:-1]
    dk, dv = LINEAR_BRANCH.steps(route, DEVICE).transitions_backward(
        Transitions(*map(torch.clone, d)), result, k, v, beta, rule, d_beta
    )
    return {**result._asdict(), "dk": dk, "dv": dv, "d_beta": d_beta}


def assert_matches(k, v, beta, d, rule="vdn_solve"):
    results = both_passes("triton", k, v, beta, d, rule)
    wide = Transitions(d.carry.double(), d.write.double())
    truths = both_passes("reference", k.double(), v.double(), beta.double(), wide, rule)
    assert_accurate(against_truth(name, results[name], truths[name], limit) for name, limit in LIMITS.items())


@pytest.mark.parametrize("rule", RULES)
def test_every_rule(rule):
    assert_matches(*draw(2, 2, 70, 2, 16), rule)


@pytest.mark.parametrize(("dim", "dtype"), [(64, torch.float16), (128, torch.bfloat16), (256, torch.bfloat16)])
def test_head_sizes(dim, dtype):
    assert_matches(*draw(1, 1, 67, 1, dim, dtype))


def test_one_token_a_frame_with_a_narrow_beta():
    k, v, beta, d = draw(1, 3, 1, 1, 16)
    assert_matches(k, v, beta.bfloat16(), d)


@pytest.mark.parametrize(("dim", "dtype"), [(64, torch.float16), (128, torch.bfloat16)])
def test_identical_keys(dim, dtype):
    k, v, beta, d = draw(1, 1, 1008, 1, dim, dtype)
    assert_matches(k[:, :1].expand_as(k), v, 1 - beta / 10, d)


@pytest.mark.parametrize("name", Transitions._fields)
def test_fp16_takes_one_gradient_that_is_zero_and_one_beyond_its_range(name):
    k, v, beta, d = draw(1, 1, 40, 1, 64, torch.float16)
    d = Transitions(*map(torch.zeros_like, d))._replace(**{name: 1e5 * d.carry})
    assert_matches(k, v, beta / 100, d, "vdn_solve")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy reports every NaN that it makes
@pytest.mark.parametrize("bad", [float("nan"), -1e4])
def test_a_bad_beta_spoils_only_its_own_head(bad):
    k, v, beta, d = draw(1, 1, 20, 2, 16)
    clean = both_passes("triton", k, v, beta, d)
    beta[0, 3, 1] = bad
    for name, result in both_passes("triton", k, v, beta, d).items():
        assert torch.equal(result[:, :, 0], clean[name][:, :, 0])
        assert result[:, :, 1].isnan().any()
