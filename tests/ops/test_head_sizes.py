"""The block-sparse engine at head sizes that its kernels reach through padding."""

import pytest
import torch

import tileway
from support.attention import masked
from support.fake_driver import fake_gpu
from support.routes import HAS_GPU, fast_routes, heavy
from support.tensors import assert_same
from support.vdn_window import window
from support.vsa import attention, layer, rows_holding

# `vsa` has a gate tensor and a prefix, and chooses among three tiles. Hidden keys hold NaN.
CALLS = {
    "attention": lambda heads=2, **shape: masked(heads=(2 * heads, heads), **shape),
    "vsa": lambda **shape: layer((2, 3, 9), prefix=5, **shape),
    "block_sparse_attention": lambda **shape: attention(rows_holding([3, 2], 3), sizes=[64, 0, 37], **shape),
    "window_attention": lambda **shape: window((4, 3, 5), radius=0, **shape),
}

pytestmark = pytest.mark.parametrize("name", CALLS)


@pytest.mark.usefixtures("route", "deterministic")
@pytest.mark.parametrize("dim", [heavy(8), 40, *map(heavy, (72, 80, 96, 112, 120))])
def test_outputs_and_gradients(name, dim):
    many = 2 if HAS_GPU else 1
    CALLS[name](batch=many, heads=many, dim=dim).assert_accurate()


@pytest.mark.heavy
@fast_routes
@pytest.mark.usefixtures("route", "deterministic")
def test_fp16(name):
    CALLS[name](dim=96, dtype=torch.float16).assert_accurate()


@pytest.mark.heavy
@fast_routes
@pytest.mark.usefixtures("route", "deterministic")
def test_any_strides_give_the_same_contiguous_results(name):
    sample = CALLS[name](dim=72)
    results = sample.mapped(lambda x: x.contiguous(memory_format=torch.channels_last)).results()
    assert all(x.is_contiguous() for key, x in results.items() if key != "out1")
    assert_same(results, sample.results())


@pytest.mark.parametrize("forced", ["cubin", "cubin_portable", "triton"])
@pytest.mark.parametrize(("dim", "padded"), [(8, 64), (56, 64), (64, None), (72, 128), (120, 128), (128, None)])
def test_a_note_tells_of_the_padding(name, forced, dim, padded):
    if forced == "triton":
        pytest.importorskip("triton")
    with tileway.use_route(forced):
        decision = CALLS[name](dim=dim).planned("sm90")
    notes = (f"q, k and v are copied: head size {dim} is padded to {padded}",) if padded else ()
    assert (decision.route, decision.notes) == (forced, notes)
    assert not any(stage.notes for stage in decision.stages if stage.op != "block_sparse_attention")


@pytest.mark.parametrize("dim", [4, 36, 136, 256])
def test_other_sizes_are_refused(name, dim):
    decision = CALLS[name](dim=dim).planned("sm90")
    assert (decision.route, decision.notes) == ("reference", ())
    for route in ("cubin", "cubin_portable", "triton"):
        assert f"head size is {dim}, needs a multiple of 8 up to 128" in decision.refused[route]


@pytest.mark.parametrize("capability", [(8, 6), (9, 0)], ids=str)
@pytest.mark.parametrize(("dim", "padded"), [(40, 64), (72, 128)])
def test_a_padded_call_launches_the_kernels_of_the_next_size(name, capability, dim, padded, monkeypatch):
    monkeypatch.setenv("TILEWAY_STRICT", "1")
    launched = {}
    for size in (dim, padded):
        sample = CALLS[name](dim=size).moved("cpu")
        with fake_gpu(capability) as driver:
            results = sample.results()
        launched[size] = [launch.kernel for launch in driver.launches]
        assert results["out"].shape == sample.inputs["q"].shape
        assert all(x.is_contiguous() for key, x in results.items() if key != "out1")
    assert launched[dim] == launched[padded] != []
