"""The `precision` argument of every operation that has one. tests/ops/int8/ judges the accuracy of 8-bit products."""

from functools import partial

import pytest
import torch

import tileway
from support.arguments import assert_refused
from support.fake_driver import fake_gpu
from support.operations import SAMPLES, WITH_PRECISION
from support.routes import only
from support.tensors import assert_same
from tileway.ops.block_sparse import reference
from tileway.routing import devices, tuned

NOTE = "this route has no 8-bit products, so it computes in full precision"

with_precision = pytest.mark.parametrize("draw", WITH_PRECISION, indirect=True)


def exported(sample):
    class Call(torch.nn.Module):
        def forward(self, tensors):
            return sample(**tensors)

    return torch.export.export(Call(), (sample.tensors,))


@with_precision
@pytest.mark.parametrize("value", ["fp8", "INT8", None, 8, torch.int8], ids=repr)
def test_an_unknown_precision(sample, value):
    assert_refused(sample, {"precision": value}, ValueError, f"precision must be 'full' or 'int8', got {value!r}")


@only("reference")
@pytest.mark.usefixtures("route")
@with_precision
def test_int8_is_for_inference_only(sample):
    sample = sample.given(precision="int8")
    expected = sample()
    for name, x in sample.inputs.items():
        tracked = sample.given(**{name: x.detach().requires_grad_()})
        with torch.no_grad():
            assert_same(tracked(), expected)
        assert_refused(tracked, {}, RuntimeError, f"is inference only, but {name} requires grad")


@with_precision
@pytest.mark.parametrize("arch", ["sm80", "sm90"])
@pytest.mark.parametrize("forced", ["cubin", "cubin_portable", "triton", "reference"])
def test_a_route_without_8_bit_products_says_so(sample, forced, arch):
    if forced == "triton":
        pytest.importorskip("triton")
    with tileway.use_route(forced):
        full, int8 = (sample.given(precision=precision).planned(arch) for precision in ("full", "int8"))
    assert (full.route, int8.route, full.notes) == (forced, forced, ())
    assert (NOTE in int8.notes) == (forced in ("triton", "reference"))
    assert not any(NOTE in stage.notes for stage in int8.stages)


@pytest.mark.heavy
@only("triton", "reference")
@pytest.mark.usefixtures("route")
@with_precision
def test_a_route_without_8_bit_products_gives_the_bits_of_full_precision(sample):
    assert_same(sample(precision="int8"), sample())


@only("reference")
@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(
    ("name", "allowed"), [("attention", [True]), ("block_sparse_attention", [True]), ("vsa", [False, True])]
)
def test_only_attention_between_tokens_may_use_8_bits(name, allowed, monkeypatch):
    """The first forward of `vsa` is its coarse branch."""
    seen, prepare = [], reference.prepare_forward
    monkeypatch.setattr(reference, "prepare_forward", lambda x, how: seen.append(how.allows_int8) or prepare(x, how))
    SAMPLES[name]()()
    SAMPLES[name]()(precision="int8")
    assert seen == [False] * len(allowed) + allowed


@pytest.mark.heavy
@pytest.mark.usefixtures("route")
@pytest.mark.operation("vsa")
def test_vsa_takes_the_same_tiles():
    sample = SAMPLES["vsa"]().given(return_mask=True)
    assert_same(sample(precision="int8")[1], sample()[1])


@pytest.mark.heavy
@pytest.mark.usefixtures("route")
@with_precision
def test_an_exported_program_keeps_its_precision(sample):
    sample = sample.given(precision="int8")
    program = exported(sample)
    (call,) = (node for node in program.graph.nodes if str(node.target).startswith("tileway."))
    assert "int8" in call.args
    assert_same(program.module()(sample.tensors), sample())


@only("reference")
@pytest.mark.usefixtures("route")
@with_precision
def test_an_exported_int8_program_refuses_an_input_that_requires_grad(sample):
    program = exported(sample.given(precision="int8")).module()
    with pytest.raises(RuntimeError, match="is inference only"):
        program(sample.tracked().tensors)


@with_precision
def test_a_tuned_order_is_for_full_precision(sample, monkeypatch):
    monkeypatch.setattr(devices, "model_of", lambda _: "X1")
    sample = sample.moved("cpu")
    tuned.save("X1", {sample.function.__name__: ["cubin_portable"]})
    with fake_gpu():
        explain = partial(tileway.explain, sample.function, **sample.inputs, **sample.options)
        assert [explain(precision=each).route for each in ("full", "int8")] == ["cubin_portable", "cubin"]
