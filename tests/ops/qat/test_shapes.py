"""Long sequences are right, and cost memory in proportion."""

import pytest
import torch

import tileway
from support.memory import peak_bytes
from support.qat import attention, large
from support.routes import HAS_GPU, only
from support.tensors import assert_same
from tileway.measure.accuracy import against_truth, assert_accurate
from tileway.measure.families.qat.smoke import LIMITS
from tileway.ops.qat import reference

pytestmark = pytest.mark.usefixtures("route")

fast_routes = only("cubin", "triton_long", "triton")


@pytest.mark.heavy
def test_memory_is_linear_in_tokens(monkeypatch):
    monkeypatch.setattr(reference, "CHUNK", 1 << 12)
    attention().results()  # cuBLAS keeps a workspace
    tokens = 1024 if HAS_GPU else 256
    short, long = (peak_bytes(attention(n, heads=1).results) for n in (tokens, 4 * tokens))
    assert short < long <= 4.2 * short


@pytest.mark.heavy
def test_the_second_output_is_made_only_for_gradients():
    sample = attention(256).tracked()
    sample()
    with torch.no_grad():
        without = peak_bytes(sample)
    assert peak_bytes(sample) >= without + sample.inputs["q"].nbytes


@pytest.mark.gpu
@fast_routes
def test_a_clip_agrees_with_the_reference_in_fp32():
    clip = large()

    def upstream(out):
        return clip.inputs["v"].to(out.dtype)

    results = clip.results(upstream)
    with tileway.use_route("reference"):
        truths = clip.mapped(torch.Tensor.float).results(upstream)
    assert_accurate(against_truth(name, results[name], truth, LIMITS[name]) for name, truth in truths.items())


@pytest.mark.gpu
@pytest.mark.usefixtures("deterministic", "much_memory")
@only("cubin", "triton")
def test_an_output_of_more_than_2_31_elements_is_right_at_the_far_end():
    one = attention(256)
    batch = 2**31 // one.inputs["q"].numel() + 2
    out, lse = one.mapped(lambda x: x.expand(batch, -1, -1, -1))()
    assert_same((out[-1:], lse[-1:]), one())
