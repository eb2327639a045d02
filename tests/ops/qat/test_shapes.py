"""New lengths cost no compilation, and long ones memory in proportion."""

import pytest
import torch

import tileway
from support.memory import peak_bytes
from support.qat import OF_LENGTH, attention
from support.routes import HAS_GPU, only
from support.tensors import assert_same
from tileway.measure.accuracy import against_truth, assert_accurate
from tileway.ops.qat import reference
from tileway.ops.qat.checks import LIMITS

pytestmark = pytest.mark.usefixtures("route")

lengths = pytest.mark.parametrize("of_length", OF_LENGTH.values(), ids=OF_LENGTH)
fast_routes = only("cubin", "triton_long", "triton")


@pytest.mark.gpu
@only("triton_long", "triton")
@lengths
def test_twenty_lengths_compile_no_triton_kernel_after_the_first(of_length, monkeypatch):
    from triton import knobs

    of_length(3).results()
    compiled = []
    monkeypatch.setattr(knobs.runtime, "jit_cache_hook", lambda **kernel: compiled.append(kernel["repr"]))
    for n in range(1, 21):
        of_length(n).results()
    assert compiled == []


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


@pytest.fixture
def clip():
    """Large enough to fill the GPU several times over."""
    return attention(4200, batch=2, heads=6)


@pytest.mark.gpu
@fast_routes
def test_the_same_bits_every_time(clip, request):
    assert_same([clip() for _ in range(4)], [clip()] * 4)
    request.getfixturevalue("deterministic")
    assert_same([clip.results() for _ in range(4)], [clip.results()] * 4)


@pytest.mark.gpu
@fast_routes
def test_a_clip_agrees_with_the_reference_in_fp32(clip):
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
