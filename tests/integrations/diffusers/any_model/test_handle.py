"""Arguments, the report, copies, and what enabling leaves alone."""

import copy
import gc
import io
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.diffusion_models import EVERYWHERE, FLUX, counts, spy, state_of, step, tiny
from tileway import RouteWarning
from tileway.integrations.diffusers import attention_handle, enable_attention, enable_vsa

SELF_ATTENTION = {"blocks.0.attn1": 1, "blocks.1.attn1": 1}


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [("precision", "fp8", ValueError), ("sparsity", 1.0, ValueError), ("dense_layers", (2,), ValueError)],
)
def test_a_bad_argument_leaves_the_model_as_it_was(name, value, error):
    model, _ = tiny()
    before = state_of(model)
    with pytest.raises(error, match=name):
        enable_attention(model, **{name: value})
    assert state_of(model) == before


@pytest.mark.parametrize("target", [None, "Wan-AI/Wan2.1-T2V-1.3B-Diffusers", torch.nn.Linear(1, 1)])
def test_a_target_without_attention_is_refused(target):
    with pytest.raises(TypeError, match="target must"):
        enable_attention(target)


def test_without_diffusers_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", None)
    with pytest.raises(ImportError, match="pip install"):
        enable_attention(torch.nn.Linear(1, 1))


def test_the_handle_sets_and_validates_precision_and_sparsity(monkeypatch):
    model, inputs = tiny()
    seen, handle = spy(monkeypatch), enable_attention(model, **EVERYWHERE)
    handle.precision, handle.sparsity = "int8", 0.5
    for name, value in (("precision", "int4"), ("sparsity", -0.1)):
        with pytest.raises(ValueError, match=name):
            setattr(handle, name, value)
    step(model, inputs)
    assert {(call["precision"], call["sparsity"]) for call in seen} == {("int8", 0.5)}
    assert (handle.precision, handle.sparsity) == ("int8", 0.5)


def test_the_report_has_a_row_for_each_layer_and_prints_as_a_table():
    model, inputs = tiny()
    handle = enable_attention(model, sparsity=0.5, min_tokens=64)
    step(model, inputs), step(model, inputs)
    assert str(handle).splitlines() == [
        "precision='full', sparsity=0.5",
        "layer           tileway  sparse  host  why the host",
        "blocks.0.attn1        2       0     0",
        "blocks.0.attn2        0       0     2  cross-attention",
        "blocks.1.attn1        2       2     0",
        "blocks.1.attn2        0       0     2  cross-attention",
    ]
    handle.reset()
    step(model, inputs)
    assert counts(handle) == SELF_ATTENTION


def test_measuring_changes_no_result_and_shows_the_error_grow_with_sparsity():
    model, inputs = tiny()
    handle, errors = enable_attention(model, min_tokens=64, measure=True), []
    random_state = torch.get_rng_state()
    for handle.sparsity in (0.0, 0.4, 0.8):
        handle.reset()
        measured = step(model, inputs)
        dense, cross, sparse, _ = handle.report()
        assert dense["error"] < 1e-5
        assert cross["error"] is None
        errors.append(sparse["error"])
    assert errors[0] < 1e-5 < errors[1] < errors[2] <= sparse["worst_head"]
    assert f"{errors[2]:.2%}" in str(handle)
    assert torch.equal(torch.get_rng_state(), random_state)
    handle.disable()
    enable_attention(model, sparsity=0.8, min_tokens=64)
    assert torch.equal(step(model, inputs), measured)


def test_a_forward_that_never_reaches_tileway_says_why_once():
    model, inputs = tiny()
    enable_attention(model)
    with pytest.warns(RouteWarning, match=r"fewer tokens than min_tokens \(2\); cross-attention \(2\)") as said:
        step(model, inputs), step(model, inputs)
    assert len(said) == 1


def test_a_backend_that_does_not_call_sdpa_is_reported():
    model, inputs = tiny()
    handle = enable_attention(model, **EVERYWHERE)
    model.set_attn_processor(lambda _, x, *__, **___: x)
    with pytest.warns(RouteWarning, match="no call of SDPA"):
        step(model, inputs)
    assert len(counts(handle, "host")) == 4


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_training_stays_with_the_host(is_checkpointed):
    model, inputs = tiny()
    if is_checkpointed:
        model.enable_gradient_checkpointing()

    def gradient():
        return torch.autograd.grad(model(**inputs).sample.square().sum(), model.blocks[0].attn1.to_q.weight)[0]

    own = gradient()
    enable_attention(model, sparsity=0.5, **EVERYWHERE)
    with pytest.warns(RouteWarning, match="gradients"):
        assert torch.equal(gradient(), own)


def test_other_models_and_threads_are_untouched_also_after_an_interruption():
    (model, inputs), (other, _) = tiny(), tiny()
    own = step(other, inputs)
    handle = enable_attention(model, sparsity=0.7, **EVERYWHERE)
    meanwhile = []

    def interrupt(*_):
        with ThreadPoolExecutor(1) as thread:
            meanwhile.append(thread.submit(step, other, inputs).result())
        raise KeyboardInterrupt

    model.blocks[0].attn1.to_q.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        step(model, inputs)
    assert torch.equal(meanwhile[0], own)
    assert torch.equal(step(other, inputs), own)
    assert counts(handle) == {}


def test_enabling_twice_is_refused_and_an_old_handle_leaves_a_new_one_alone():
    model, inputs = tiny()
    assert attention_handle(model) is None
    old = enable_attention(model, **EVERYWHERE)
    with pytest.raises(RuntimeError, match="attention_handle"):
        enable_attention(model)
    attention_handle(model).disable()
    new = enable_attention(model, **EVERYWHERE)
    old.disable()
    step(model, inputs)
    assert (counts(old), counts(new)) == ({}, SELF_ATTENTION)


def _pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("copied", [copy.deepcopy, _pickled])
def test_a_copy_has_settings_and_counts_of_its_own(copied):
    model, inputs = tiny(FLUX)
    own, kinds = step(model, inputs), [type(each) for each in model.modules()]
    handle = enable_attention(model, sparsity=0.7, **EVERYWHERE)
    sparse = step(model, inputs)
    twin = copied(model)
    handle.disable()
    del model
    gc.collect()
    assert torch.equal(step(twin, inputs), sparse)
    assert [set(counts(each).values()) for each in (handle, attention_handle(twin))] == [{1}, {2}]
    attention_handle(twin).disable()
    assert [type(each) for each in twin.modules()] == kinds
    assert torch.equal(step(twin, inputs), own)


def test_a_saved_model_is_an_ordinary_one(tmp_path):
    model, inputs = tiny()
    own = step(model, inputs)
    enable_attention(model, sparsity=0.7, **EVERYWHERE)
    model.save_pretrained(tmp_path)
    assert torch.equal(step(type(model).from_pretrained(tmp_path), inputs), own)


@pytest.mark.parametrize("vsa_is_first", [False, True])
def test_vsa_keeps_its_layers_in_either_order(vsa_is_first):
    (model, inputs), (alone, _) = tiny(), tiny()
    vsa_settings = {"sparsity": 0.5, "gates": "zeros", "dense_layers": (0,)}
    enable_vsa(alone, **vsa_settings)
    vsa = enable_vsa(model, **vsa_settings) if vsa_is_first else None
    handle = enable_attention(model, sparsity=0.7, **EVERYWHERE)
    vsa = vsa or enable_vsa(model, **vsa_settings)
    with pytest.warns(RouteWarning, match="enable_vsa runs this layer"):
        assert torch.equal(step(model, inputs), step(alone, inputs))
    vsa.disable()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        step(model, inputs)
    assert counts(handle, "sparse") == SELF_ATTENTION
