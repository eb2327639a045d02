"""Both nodes in the real ComfyUI, whose sampler runs a tiny random Wan."""

import asyncio
import gc
import logging
import weakref
from functools import partial
from importlib import import_module
from unittest.mock import Mock, patch

import pytest
import torch

import tileway
from support.comfyui import (
    LAYERS,
    STEPS,
    WIDTH,
    comfy,
    folder_paths,
    loaded,
    nodes,
    randomized,
    saved,
    video,
    wan_weights,
)
from tileway.cli.comfyui import FILE, install
from tileway.integrations.comfyui import NODE_CLASS_MAPPINGS
from tileway.integrations.comfyui.hook import HOOK
from tileway.integrations.takeover import calls

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::tileway.RouteWarning")]

WAN = "wan.safetensors"


def attention(model, **inputs):
    return NODE_CLASS_MAPPINGS["TilewayAttention"]().patch(model, **{"min_tokens": 0} | inputs)[0]


def vsa(model, gates=WAN, **inputs):
    return NODE_CLASS_MAPPINGS["TilewayVSA"]().patch(model, gates, **{"sparsity": 0.5} | inputs)[0]


both = pytest.mark.parametrize("node", [partial(attention, sparsity=0.5), vsa], ids=["attention", "vsa"])


def assert_same_video(actual, expected):
    """Up to fp32's rounding, which the layers and steps add up. Sparsity changes a video by more than 1e-3."""
    assert (actual - expected).norm() / expected.norm() < 1e-5


def assert_other_video(actual, expected):
    assert (actual - expected).norm() / expected.norm() > 1e-3


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = [str(tmp_path_factory.mktemp("models"))], folder_paths.supported_pt_extensions
    with patch.dict(folder_paths.folder_names_and_paths, diffusion_models=folder):
        saved(WAN, weights := wan_weights())
        yield weights


@pytest.fixture
def model(weights):
    yield loaded(WAN)
    comfy.model_management.unload_all_models()


def test_comfyui_finds_the_installed_nodes_and_accepts_their_defaults(model, tmp_path):
    (tmp_path / "custom_nodes").mkdir()
    install(tmp_path)
    assert asyncio.run(nodes.load_custom_node(str(tmp_path / "custom_nodes" / FILE)))
    for name in ("TilewayAttention", "TilewayVSA"):
        node = nodes.NODE_CLASS_MAPPINGS[name]
        widgets = {key: spec for group in node.INPUT_TYPES().values() for key, spec in group.items() if key != "model"}
        inputs = {key: WAN if key == "gates" else details["default"] for key, (_, details) in widgets.items()}
        assert "gates" not in widgets or WAN in widgets["gates"][0]
        (clone,) = getattr(node(), node.FUNCTION)(model=model, **inputs)
        assert clone is not model
        assert clone.is_clone(model)


@pytest.mark.parametrize("cfg", [1.0, 3.0])
def test_exact_attention_gives_comfyuis_video(model, taken, caplog, cfg):
    with caplog.at_level(logging.INFO, "tileway"):
        assert_same_video(video(attention(model), cfg=cfg), video(model, cfg=cfg))
    assert len(taken) in {STEPS * LAYERS, 2 * STEPS * LAYERS}  # The two prompts share a batch if memory allows.
    assert f"{len(taken)} stayed with ComfyUI for: cross-attention" in caplog.text


@pytest.mark.parametrize(("sampler", "steps"), [("euler", "ddss"), ("heun", "dddssss")])
def test_the_first_steps_and_the_dense_layers_have_no_sparsity_in_every_video(model, taken, sampler, steps):
    patched = attention(model, sparsity=0.5, dense_until=0.5, dense_layers="0, -1", precision="int8")
    first, second = video(patched, sampler=sampler), video(patched, sampler=sampler)
    assert torch.equal(first, second)
    assert_other_video(first, video(model, sampler=sampler))
    expected = [sparsity for step in 2 * steps for sparsity in (0, 0.5 * (step == "s"), 0)]
    assert [each.get("sparsity", 0) for each in taken] == expected
    assert {each["precision"] for each in taken} == {"int8"}


@both
def test_the_original_is_untouched_and_a_second_video_is_the_same(model, node):
    def state():
        return [(set(vars(each)), list(each._parameters)) for each in model.model.diffusion_model.modules()]

    dense, before = video(model), state()
    patched = node(model)
    first = video(patched)
    assert_other_video(first, dense)
    assert state() == before
    assert torch.equal(video(model), dense)
    assert video(patched, shape=(2, 16, 2, 16, 10)).isfinite().all()
    assert torch.equal(video(patched), first)


@both
def test_an_earlier_override_gets_the_cross_attention(model, node):
    earlier, keys = model.clone(), []
    earlier.model_options["transformer_options"][HOOK] = lambda func, q, k, *args, **kwargs: (
        keys.append(k.shape[1]) or func(q, k, *args, **kwargs)
    )
    assert torch.equal(video(node(earlier)), video(node(model)))
    assert keys == [7] * STEPS * LAYERS


def test_a_later_override_is_reported_or_left_the_cross_attention(model):
    def replaced(patched):
        patched.model_options["transformer_options"][HOOK] = lambda func, *args, **kwargs: func(*args, **kwargs)
        return patched

    with pytest.warns(tileway.RouteWarning, match="a later node replaced"):
        video(replaced(attention(model)))
    assert torch.equal(video(replaced(vsa(model))), video(vsa(model)))


def test_a_run_that_stays_with_comfyui_is_reported_once(model):
    patched = attention(model, min_tokens=4096)
    with pytest.warns(tileway.RouteWarning, match="fewer tokens than min_tokens") as caught:
        videos = video(patched), video(patched), video(model)
    assert sum(each.category is tileway.RouteWarning for each in caught) == 1
    assert torch.equal(videos[0], videos[2])


@pytest.mark.parametrize("sparsity", [0.0, 0.5])
def test_vsa_is_what_enable_vsa_makes_of_the_checkpoint(model, weights, sparsity):
    diffusers = pytest.importorskip("diffusers", reason="needs diffusers")
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    from tileway.integrations.diffusers import enable_vsa

    other = diffusers.WanTransformer3DModel(num_attention_heads=2, ffn_dim=32, num_layers=LAYERS)
    other.load_state_dict(convert_wan_transformer_to_diffusers({k: x for k, x in weights.items() if "gate" not in k}))
    enable_vsa(other, sparsity, gates=weights)

    def forward(_, x, timestep, context, *args, **kwargs):
        return other(x, timestep, context).sample

    through_diffusers = model.clone()
    through_diffusers.add_wrapper_with_key("diffusion_model", "diffusers", forward)
    run = partial(video, shape=(1, 16, 5, 12, 14), cfg=3.0)
    assert_same_video(run(vsa(model, sparsity=sparsity)), run(through_diffusers))
    assert_other_video(run(model), run(through_diffusers))


def test_a_missing_gate_is_named(model, weights):
    lacking = saved("lacking.safetensors", {k: x for k, x in weights.items() if "1.to_gate_compress" not in k})
    with pytest.raises(ValueError, match=r"lacks blocks\.1\.to_gate_compress\.weight"):
        vsa(model, lacking)


@pytest.mark.usefixtures("model")
@both
def test_fp8_weights_give_the_video_of_their_values(weights, node):
    small = {
        k: x.to(torch.float8_e4m3fn) if x.dim() == 2 else x.to(torch.float8_e4m3fn).float() for k, x in weights.items()
    }
    files = saved("fp8.safetensors", small), saved("wide.safetensors", {k: x.float() for k, x in small.items()})
    in_fp8 = loaded(files[0], "fp8_e4m3fn")
    assert in_fp8.model_dtype() == torch.float8_e4m3fn
    gates = [{"gates": file} if node is vsa else {} for file in files]
    assert_same_video(video(node(in_fp8, **gates[0])), video(node(loaded(files[1]), **gates[1])))


def test_a_scaled_fp8_checkpoint_gives_the_values_of_its_gates(weights):
    small, wide = weights | {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}, dict(weights)
    for name in [name for name, x in weights.items() if x.dim() == 2]:
        small[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
        small[name.replace("weight", "scale_weight")] = torch.tensor(1 / 64)
        wide[name] = small[name].float() / 64
    files = saved("scaled.safetensors", small), saved("unscaled.safetensors", wide)
    scaled = loaded(files[0])
    assert torch.equal(*(video(vsa(scaled, file)) for file in files))


@both
def test_a_16_bit_compute_dtype_holds_on_either_side_of_the_node(model, node):
    def in_bf16(patcher):
        clone = patcher.clone()
        clone.set_model_compute_dtype(torch.bfloat16)
        return clone

    before = video(node(in_bf16(model)), steps=2)
    assert torch.equal(video(in_bf16(node(model)), steps=2), before)
    assert_other_video(video(node(model), steps=2), before)


def test_the_gates_are_freed_with_the_clone(model):
    patched = vsa(model)
    gates = weakref.ref(patched.get_additional_models()[0].model)
    video(patched, steps=1)
    del patched
    gc.collect()
    assert gates() is None


@both
def test_a_lora_holds_on_either_side_of_the_node(model, node):
    def with_lora(patcher):
        clone = patcher.clone()
        change = torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(3)) / WIDTH**0.5
        assert clone.add_patches({"diffusion_model.blocks.1.self_attn.v.weight": (change,)})
        return clone

    before = video(node(with_lora(model)))
    assert torch.equal(video(with_lora(node(model))), before)
    assert_other_video(video(node(model)), before)


def test_comfyui_loads_and_offloads_the_gates(model, monkeypatch):
    patched = vsa(model)
    (gates,) = patched.get_additional_models()
    expected = video(patched)
    assert gates.loaded_size() == LAYERS * (WIDTH + 1) * WIDTH * 4
    comfy.model_management.unload_all_models()
    assert gates.loaded_size() == 0

    load = comfy.model_management.LoadedModel.model_load
    monkeypatch.setattr(comfy.model_management.LoadedModel, "model_load", lambda self, _, **rest: load(self, 1, **rest))
    assert torch.equal(video(patched), expected)
    assert gates.model.model_lowvram
    assert model.model.model_lowvram


@both
def test_image_to_video_and_vace_run(model, taken, node):
    clip = Mock(penultimate_hidden_states=torch.ones(1, 257, 1280))
    vace = {"vace_frames": [torch.ones(1, 32, 5, 12, 14)], "vace_mask": [torch.ones(1, 64, 5, 12, 14)]}
    for weights, conditions in (
        (wan_weights(model_type="i2v", in_dim=36), {"clip_vision_output": clip}),
        (wan_weights("VaceWanModel", vace_layers=1, vace_in_dim=96), vace),
    ):
        other = loaded(saved("other.safetensors", weights))
        assert_other_video(video(node(other), **conditions), video(other, **conditions))


def test_vsa_refuses_tokens_beside_the_video(model):
    other = loaded(saved("reference.safetensors", wan_weights(in_dim_ref_conv=16)))
    with pytest.raises(ValueError, match=r"252 tokens, but the video's grid \(5, 6, 7\) has 210"):
        video(vsa(other), shape=(1, 16, 5, 12, 14), reference_latents=[torch.ones(1, 16, 1, 12, 14)])


@both
@pytest.mark.parametrize("keys", [["diffusion_model"], [f"diffusion_model.blocks.{n}" for n in range(LAYERS)]], ids=len)
def test_a_compiled_model_gives_the_same_video_and_compiles_once(model, node, keys):
    """The model is first compiled without the node, and ComfyUI's compile node would not see that as a change."""
    graphs = []

    def compiled(patcher):
        clone = patcher.clone()
        import_module("comfy_api.torch_helpers").set_torch_compile_wrapper(clone, backend, options, keys=keys)
        return clone

    def backend(graph, inputs, **_):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    options = {"guard_filter_fn": lambda guards: ["transformer_options" not in guard.name for guard in guards]}
    dense, expected = video(compiled(model)), video(node(model))
    assert_same_video(video(compiled(node(model))), expected)
    count = len(graphs)
    assert_same_video(video(node(compiled(model))), expected)
    assert len(graphs) == count > 0
    assert_same_video(video(compiled(model)), dense)


@pytest.fixture
def image_model(request):
    """A tiny network with joint attention, and the arguments of its forward, which hold 5 text tokens."""
    flux = {
        "in_channels": 4,
        "out_channels": 4,
        "vec_in_dim": 8,
        "context_in_dim": 8,
        "hidden_size": 32,
        "num_heads": 2,
    }
    flux |= {"mlp_ratio": 1, "depth": 2, "depth_single_blocks": 1, "axes_dim": [4, 6, 6], "theta": 100}
    flux |= {"qkv_bias": True, "guidance_embed": False}
    y, image, clip = {"y": torch.ones(1, 8)}, (1, 4, 24, 24), (1, 4, 2, 16, 18)
    heads = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 3}
    hunyuan = {"patch_size": [1, 2, 2], "byt5": False, "meanflow": False, "use_cond_type_embedding": False}
    hunyuan |= {"vision_in_dim": None, "meanflow_sum": False}
    mochi = {"hidden_size_x": 48, "hidden_size_y": 16, "depth": 3, "num_heads": 2, "t5_feat_dim": 8, "qk_norm": True}
    qwen = {"in_channels": 16, "out_channels": 4, "joint_attention_dim": 8, "axes_dims_rope": (4, 6, 6)}
    cog = {"in_channels": 4, "out_channels": 4, "text_embed_dim": 8, "use_rotary_positional_embeddings": True}
    sd3 = {"input_size": None, "depth": 3, "num_patches": 256, "pos_embed_max_size": 16, "adm_in_channels": 8}
    h3 = {"hidden_size": 32, "token_refiner_num_layers": 1, "ffn_hidden_size": 16, "latents_dim": 4, "text_dim": 8}
    h3 |= {"audio_latents_dim": 4, "time_embed_hidden_size": 8, "time_embed_dim": 8, "rope_inv_freq_len": 2}
    module, name, config, shape, inputs = {
        "flux": ("flux.model", "Flux", flux | {"patch_size": 2, "txt_ids_dims": []}, image, y),
        "hunyuan": ("hunyuan_video.model", "HunyuanVideo", flux | hunyuan, clip, y),
        "qwen": ("qwen_image.model", "QwenImageTransformer2DModel", heads | qwen, (1, 4, 1, 24, 24), {}),
        "mochi": (
            "genmo.joint_model.asymm_models_joint",
            "AsymmDiTJoint",
            mochi
            | {
                "mlp_ratio_x": 256,
                "use_t5": True,
                "in_channels": 4,
                "t5_token_length": 5,
                "posenc_preserve_area": True,
            },
            clip,
            {"attention_mask": torch.ones(1, 5, dtype=torch.bool), "num_tokens": 3},
        ),
        "sd3": ("modules.diffusionmodules.mmdit", "OpenAISignatureMMDITWrapper", sd3, image, y),
        "cogvideo": ("cogvideo.model", "CogVideoXTransformer3DModel", heads | cog, clip, {}),
        "minimax": ("minimax.model", "MiniMaxH3Model", heads | h3, clip, {}),
    }[request.param]
    kind = getattr(pytest.importorskip(f"comfy.ldm.{module}", reason=f"this ComfyUI has no {name}"), name)
    if params := getattr(import_module(kind.__module__), f"{name}Params", None):  # Releases differ in these.
        config = {key: value for key, value in config.items() if key in params.__annotations__}
    network = randomized(kind(**config, dtype=torch.float32, operations=comfy.ops.disable_weight_init))
    if request.param == "mochi":  # Otherwise the pooled prompt would change the video's keys too.
        network.t5_y_embedder.to_out.weight.zero_()
    x = torch.randn(shape)
    text = torch.randn(1, 5, 192 if request.param == "sd3" else 8)
    return network, [x, torch.randn(1, 4, 2, 3)] if request.param == "minimax" else x, {"context": text, **inputs}


def one_step(model, network, x, inputs, **settings):
    """The network's result with the node, as if it were the model's, or with no settings on its own."""

    def forward(_x, t, _concat, _context, _control, options):
        return network(x, t, **inputs, transformer_options=options)

    if not settings:
        return forward(None, torch.ones(1), None, None, None, {})[0]
    model.model.diffusion_model = network
    patched = attention(model, min_tokens=100, **settings)
    (wrapper,) = patched.get_wrappers("apply_model", "TilewayAttention")
    executor = Mock(class_obj=model.model, side_effect=forward)
    return wrapper(executor, None, torch.ones(1), None, None, None, patched.model_options["transformer_options"])[0]


@pytest.mark.parametrize("image_model", ["hunyuan", "qwen"], indirect=True)
@torch.inference_mode()
def test_a_padded_prompt_reaches_tileway_in_every_block(model, image_model, taken):
    network, x, inputs = image_model
    step = partial(one_step, model, network, x, inputs | {"attention_mask": torch.tensor([[1, 1, 1, 0, 0]])})
    assert_same_video(step(sparsity=0.0), step())
    assert len(taken) == 3


@pytest.mark.parametrize(
    "image_model", ["flux", "hunyuan", "qwen", "mochi", "sd3", "cogvideo", "minimax"], indirect=True
)
@torch.inference_mode()
def test_joint_attention_keeps_its_text_exact(model, image_model, monkeypatch):
    """The first block's keys that change with the prompt must be the ones at the `prefix` or the `suffix`."""
    network, x, inputs = image_model
    seen = []

    def spy(q, k, v, **keywords):
        seen.append((k.clone(), keywords))
        return tileway.attention(q, k, v, **keywords)

    def step(context, **settings):
        seen.clear()
        return one_step(model, network, x, inputs | {"context": context}, **settings)

    monkeypatch.setattr(calls, "attention", spy)
    context = inputs["context"]
    assert_same_video(step(context, sparsity=0.0), step(context))
    step(context.flip(1, 2), sparsity=0.5, dense_layers="")
    other_keys = seen[0][0]
    step(context, sparsity=0.5, dense_layers="-2")
    (keys, first), (_, second), (_, third) = seen
    assert (first, second.get("sparsity", 0)) == (third, 0)
    is_exact = torch.ones(keys.shape[1], dtype=torch.bool)
    is_exact[first["prefix"] : keys.shape[1] - first["suffix"]] = False
    is_text = (keys != other_keys).flatten(2).any(2)[0]
    assert is_text.any()
    assert is_exact[is_text].all()
    assert (~is_exact).sum() == 144  # the image or video
