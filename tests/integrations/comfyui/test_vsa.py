"""`TilewayVSA` against a stand-in for ComfyUI."""

import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

import tileway
from support.comfyui_stand_in import GRID, HEADS, WIDTH, Block, Model, backend, hooked
from tileway.integrations.comfyui import NODE_CLASS_MAPPINGS
from tileway.integrations.comfyui.hook import HOOK

pytestmark = pytest.mark.filterwarnings("error::tileway.RouteWarning")

NODE = NODE_CLASS_MAPPINGS["TilewayVSA"]
FILE = "wan.safetensors"


def random_gates(layers=(0, 1, 2), width=WIDTH):
    generator = torch.Generator().manual_seed(3)
    return {
        f"model.diffusion_model.blocks.{layer}.to_gate_compress.{part}": torch.randn(shape, generator=generator).half()
        for layer in layers
        for part, shape in (("weight", (width, width)), ("bias", (width,)))
    }


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    """`models/diffusion_models`, and the modules of ComfyUI that the node imports."""
    folders = {"diffusion_models": tmp_path}
    paths = SimpleNamespace(
        folder_names_and_paths=folders,
        get_filename_list=lambda kind: sorted(each.name for each in folders[kind].iterdir()),
        get_full_path_or_raise=lambda kind, name: str(folders[kind] / name),
    )
    comfy = Mock()
    comfy.ops.manual_cast.Linear = torch.nn.Linear
    comfy.model_patcher.ModelPatcher = lambda model, **_: SimpleNamespace(model=model)
    modules = {
        "folder_paths": paths,
        "comfy": comfy,
        "comfy.ops": comfy.ops,
        "comfy.model_patcher": comfy.model_patcher,
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    save_file(random_gates(), tmp_path / FILE)
    return tmp_path


def patched(model=None, gates=FILE, **inputs):
    return NODE().patch(model or Model(), gates, **inputs)[0]


def expected(grid, sparsity):
    model, gates = Model(), iter(random_gates().values())
    for block in model.network.blocks:
        weight, bias = next(gates).float(), next(gates).float()

        def forward(x, *_, qkv=block.self_attn.qkv, weight=weight, bias=bias, **__):
            q, k, v, gate = (each.unflatten(2, (HEADS, -1)) for each in (*qkv(x), F.linear(x, weight, bias)))
            return tileway.vsa(q, k, v, grid=grid, sparsity=sparsity, gate=gate).flatten(2)

        block.self_attn.forward = forward
    return model.sample()


@pytest.mark.parametrize(("sparsity", "options"), [(0.0, {}), (0.5, {}), (0.5, {"grid_sizes": torch.Size([7, 5, 6])})])
def test_each_layer_is_vsa_with_its_gate(sparsity, options):
    assert torch.equal(
        patched(sparsity=sparsity).sample(**options), expected(options.get("grid_sizes", GRID), sparsity)
    )


def test_the_precision_reaches_vsa(monkeypatch):
    spy = Mock(side_effect=tileway.vsa)
    monkeypatch.setattr("tileway.integrations.comfyui.vsa.vsa", spy)
    patched(precision="int8").sample()
    assert [each.kwargs["precision"] for each in spy.call_args_list] == ["int8"] * 3


def test_the_original_is_untouched_and_a_second_node_replaces_the_first(folder):
    model = Model()
    dense = model.sample()
    twice = patched(patched(model, sparsity=0.1), str(folder / FILE), sparsity=0.5)
    assert torch.equal(twice.sample(), expected(GRID, 0.5))
    assert torch.equal(model.sample(), dense)
    assert (len(twice.additional_models), model.additional_models) == (1, {})


def test_another_override_keeps_the_cross_attention():
    keys = []
    patched().sample(**{HOOK: lambda func, q, k, v, **rest: keys.append(k.shape[1]) or func(q, k, v, **rest)})
    assert keys == [5, 5, 5]


@pytest.mark.parametrize(
    ("gates", "message"),
    [
        (random_gates((0, 2)), r"lacks blocks\.1\.to_gate_compress\.weight"),
        (random_gates(range(4)), r"blocks\.3\.to_gate_compress"),
        (random_gates(width=16), r"blocks\.0\.to_gate_compress\.weight must have shape"),
        ({"blocks.0.self_attn.q.weight": torch.ones(1)}, "holds no .* use TilewayAttention"),
    ],
)
def test_gates_that_do_not_fit_are_named(folder, gates, message):
    save_file(gates, folder / "other.safetensors")
    with pytest.raises(ValueError, match=message):
        patched(gates="other.safetensors")


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({"sparsity": 1.5}, ValueError, "sparsity"),
        ({"precision": "fp8"}, ValueError, "precision"),
        ({"gates": "gone.safetensors"}, FileNotFoundError, "gone.safetensors is in neither"),
        ({"model": Model(double_blocks=[Block])}, TypeError, "needs a Wan model"),
    ],
)
def test_a_bad_input_is_named(inputs, error, message):
    with pytest.raises(error, match=message):
        patched(**inputs)


def test_the_editor_lists_the_files_that_can_be_read(folder):
    (folder / "pickled.ckpt").touch()
    inputs = NODE.INPUT_TYPES()["required"]
    assert (list(inputs), inputs["gates"][0]) == (["model", "gates", "sparsity", "precision"], [FILE])


@pytest.mark.parametrize(
    ("attend", "error", "message"),
    [
        (lambda x, options: backend(x, x, x, HEADS), RuntimeError, "ignores ComfyUI's attention override"),
        (lambda x, options: hooked(hooked(x, x, x, options), x, x, options), RuntimeError, "more than once"),
        (lambda x, options: options[HOOK](None, x, x, x, HEADS, mask=x[0] > 0), RuntimeError, "with a mask"),
        (lambda x, options: hooked(*[x.repeat(1, 2, 1)] * 3, options), ValueError, "420 tokens"),
    ],
)
def test_a_layer_that_cannot_be_vsa_is_an_error(attend, error, message):
    model = patched()
    model.network.blocks[1].self_attn.forward = lambda x, _, transformer_options: attend(x, transformer_options)
    with pytest.raises(error, match=rf"blocks\.1\.self_attn .*{message}"):
        model.sample()


def test_a_run_that_never_reaches_a_layer_is_reported():
    model = patched()
    model.network.forward = lambda x, *_: x
    with pytest.warns(tileway.RouteWarning, match="TilewayVSA: no attention call"):
        model.sample()
