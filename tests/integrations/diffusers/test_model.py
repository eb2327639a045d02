"""`enable_vsa` on diffusers' real Wan class: what it computes, and how it is steered and undone."""

import copy
import io
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from support.wan import GRID, clip, diffusers, expected, gradients, random_gates, snapshot, step, wan
from tileway.integrations.diffusers import enable_vsa, processor, vsa_handle


@pytest.mark.parametrize("grid", [GRID, (1, 3, 2)])
def test_sparsity_0_with_zero_gates_is_the_dense_model(grid):
    model, inputs = wan(), clip(grid, batch=2)
    dense = step(model, inputs)
    enable_vsa(model, sparsity=0, gates="zeros")
    assert_close(step(model, inputs), dense)


@pytest.mark.parametrize(("gates", "tile"), [(None, (4, 4, 4)), (random_gates(), (2, 8, 8))], ids=["plain", "gated"])
def test_it_is_vsa_on_the_models_own_q_k_and_v(gates, tile):
    model, dense, inputs = wan(), wan(), clip(batch=2)
    enable_vsa(model, 0.5, gates, tile)
    leaves = {name: x.clone().requires_grad_() for name, x in (gates or {}).items()}
    out, truth = step(model, inputs), expected(dense, inputs, (0.5, 0.5), leaves, tile)
    assert_close(out, truth)
    assert not torch.allclose(out, step(dense, inputs), atol=1e-3)
    true_gradients = gradients(dense, truth / 32) | {name: x.grad for name, x in leaves.items()}
    assert_close(gradients(model, out / 32), true_gradients)


def test_sparsity_can_change_between_steps():
    model, dense = wan(), wan()
    handle = enable_vsa(model)
    assert handle.sparsity == 0.8
    handle.sparsity = 0
    assert torch.equal(step(model), step(dense))
    handle.sparsity = 0.5
    with pytest.raises(ValueError, match=r"sparsity must lie in \[0, 1\], got 80"):
        handle.sparsity = 80
    assert_close(step(model), expected(dense, clip(), (0.5, 0.5)))


@pytest.mark.parametrize("gated", [(), (0,), (0, 1)])
def test_a_dense_layer_skips_nothing_and_keeps_any_gate_it_is_given(gated):
    model, gates = wan(), random_gates(gated) or None
    enable_vsa(model, 0.5, gates, dense_layers=[-1])
    assert_close(step(model), expected(wan(), clip(), (0.5, 0), gates))


def test_fused_projections_give_the_same():
    model = wan()
    enable_vsa(model, 0.5, random_gates())
    apart = step(model)
    model.fuse_qkv_projections()
    model.blocks[0].attn1.to_q = None
    assert_close(step(model), apart)


def test_wan_2_2s_timestep_for_each_token():
    model, inputs = wan(), clip() | {"timestep": torch.arange(5 * 6 * 7)[None]}
    enable_vsa(model, 0.5, random_gates())
    assert_close(step(model, inputs), expected(wan(), inputs, (0.5, 0.5), random_gates()))


def test_image_to_video_keeps_its_cross_attention():
    model, dense = (wan(image_dim=8, added_kv_proj_dim=32) for _ in range(2))
    text, image = torch.randn(1, 512, 8), torch.randn(1, 5, 8)
    inputs = clip() | {"encoder_hidden_states": text, "encoder_hidden_states_image": image}
    enable_vsa(model, 0.5)
    assert_close(step(model, inputs), expected(dense, inputs, (0.5, 0.5)))


def test_disable_restores_the_model():
    model = wan()
    before, dense, random_state = snapshot(model), step(model), torch.get_rng_state()
    handle = enable_vsa(model, gates=random_gates())
    assert torch.equal(torch.get_rng_state(), random_state)
    step(model)
    handle.disable()
    assert snapshot(model) == before
    assert torch.equal(step(model), dense)


def test_enabling_twice_is_refused_and_an_old_handle_has_no_power():
    model = wan()
    first = enable_vsa(model, 0.9, "zeros")
    with pytest.raises(RuntimeError, match=r"already enabled.*disable\(\)"):
        enable_vsa(model)
    first.disable()
    enable_vsa(model, 0.5, random_gates())
    first.disable()
    first.sparsity = 0
    assert_close(step(model), expected(wan(), clip(), (0.5, 0.5), random_gates()))


def pickled(model):
    torch.save(model, stream := io.BytesIO())
    return torch.load(io.BytesIO(stream.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_a_model_of_its_own_with_a_handle_of_its_own(duplicate):
    model = wan()
    handle = enable_vsa(model, 0.5, random_gates())
    out, twin = step(model), duplicate(model)
    handle.sparsity = 0
    handle.disable()
    assert vsa_handle(model) is None
    assert torch.equal(step(twin), out)

    with pytest.raises(RuntimeError, match="vsa_handle gives its handle"):
        enable_vsa(twin)
    vsa_handle(twin).sparsity = 0.75
    assert_close(step(twin), expected(wan(), clip(), (0.75, 0.75), random_gates()))
    vsa_handle(twin).disable()
    assert torch.equal(step(twin), step(model))
    assert (twin.to_json_string(), twin.state_dict().keys()) == (model.to_json_string(), model.state_dict().keys())


@pytest.mark.parametrize("sparsity", [0.7, 0.8, 0.9, 0.1, 1 / 3, 1e-20, 1])
@torch.no_grad()
def test_a_sparsity_takes_the_tiles_that_it_takes_in_vsa(sparsity):
    model, inputs = wan(num_layers=1), clip((1, 20, 24))  # 30 tiles, where rounding decides the count
    enable_vsa(model, sparsity)
    assert_close(step(model, inputs), expected(wan(num_layers=1), inputs, [sparsity]))


def test_precision_reaches_every_layer_and_is_for_inference_only():
    model = wan()
    handle = enable_vsa(model, 0, dense_layers=[0], precision="int8")
    with pytest.raises(RuntimeError, match='precision="int8" is inference only'):
        step(model)
    with pytest.raises(ValueError, match="precision must be"):
        handle.precision = "fp8"
    with torch.no_grad(), patch.object(processor, "vsa", wraps=processor.vsa) as vsa:
        step(model)
    assert [call.kwargs["precision"] for call in vsa.call_args_list] == [handle.precision] * 2 == ["int8"] * 2
    handle.precision = "full"
    assert torch.equal(step(model), step(wan()))


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"sparsity": -0.1}, ValueError, "sparsity must lie in"),
        ({"sparsity": "0.8"}, TypeError, "sparsity must be a number"),
        ({"tile": (4, 4, 5)}, ValueError, "tile must have a volume"),
        ({"dense_layers": [2]}, ValueError, "dense_layers must be below 2"),
        ({"dense_layers": [-3]}, ValueError, "dense_layers must be at least -2"),
        ({"dense_layers": 1}, TypeError, "dense_layers must be a collection"),
        ({"precision": "fp8"}, ValueError, "precision must be 'full' or 'int8'"),
        ({"gates": "auto"}, FileNotFoundError, "does not record where it was loaded from"),
        ({"gates": True}, TypeError, "gates must be a state dict"),
    ],
)
def test_a_bad_argument_changes_nothing(arguments, error, message):
    model = wan()
    before = snapshot(model)
    with pytest.raises(error, match=message):
        enable_vsa(model, **arguments)
    assert snapshot(model) == before


def test_another_model_is_refused():
    with torch.device("meta"):
        vace = diffusers.WanVACETransformer3DModel(num_layers=1, vace_layers=[0])
    with pytest.raises(
        TypeError, match=r"WanTransformer3DModel, got WanVACETransformer3DModel.*enable_attention.*tileway\.vsa"
    ):
        enable_vsa(vace)


def test_a_wrapped_model_is_refused_with_the_right_order():
    with pytest.raises(TypeError, match=r"got Sequential.*before it is wrapped"):
        enable_vsa(torch.nn.Sequential(wan()))


def test_a_processor_set_meanwhile_is_named_and_outlives_disable():
    model = wan()
    other = type(model.blocks[1].attn1.processor)()
    handle = enable_vsa(model, 0.5, "zeros")
    model.blocks[1].attn1.set_processor(other)
    with pytest.raises(RuntimeError, match=r"blocks\.1\.attn1 was replaced.*disable\(\)"):
        step(model)
    handle.disable()
    assert model.blocks[1].attn1.processor is other
    assert torch.equal(step(model), step(wan()))


def test_a_processor_with_weights_is_not_replaced():
    model = wan()
    model.blocks[1].attn1.set_processor(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match=r"blocks\.1\.attn1 has a Linear with weights"):
        enable_vsa(model)


def test_a_layer_called_without_the_grid_or_with_a_mask_says_so():
    model, x = wan(), torch.randn(1, 5 * 6 * 7, 32)
    enable_vsa(model)
    rotary = model.rope(clip()["hidden_states"])
    with pytest.raises(ValueError, match="grid from rotary_emb"):
        model.blocks[0].attn1(x, None, None, rotary[:2])
    with pytest.raises(ValueError, match="attention_mask must be None"):
        model.blocks[0].attn1(x, None, torch.ones(1), rotary)


def test_a_missing_diffusers_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers.models.transformers.transformer_wan", None)
    with pytest.raises(ImportError, match="pip install 'diffusers"):
        enable_vsa(torch.nn.Identity())


@pytest.mark.slow
def test_importing_the_integration_does_not_import_diffusers():
    code = "import sys, tileway.measure.suites.diffusers; print({'diffusers', 'safetensors'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
