"""Gates: loaded from each kind of source, trained, saved, and refused when they do not fit."""

import gguf
import pytest
import torch
from torch.testing import assert_close

from support.wan import clip, diffusers, expected, gates_of, random_gates, snapshot, step, wan
from tileway.integrations.diffusers import enable_vsa

save_file = pytest.importorskip("safetensors.torch").save_file
LAST = "blocks.1.to_gate_compress"


def in_a_file(tensors, folder):
    save_file(tensors, folder / "model.safetensors")
    return str(folder / "model.safetensors")


def in_shards(tensors, folder):
    """With no index, and each layer's weight in another file than its bias."""
    for part in ("weight", "bias"):
        save_file({name: x for name, x in tensors.items() if name.endswith(part)}, folder / f"{part}.safetensors")
    return folder


def with_a_prefix(tensors, _folder):
    return {f"_orig_mod.{name}": x for name, x in tensors.items()}


@pytest.mark.parametrize("store", [lambda tensors, _: tensors, with_a_prefix, in_a_file, in_shards])
def test_gates_become_parameters(store, tmp_path):
    model, gates = wan(), random_gates()
    enable_vsa(model, gates=store(model.state_dict() | gates, tmp_path))
    assert_close(gates_of(model), gates, rtol=0, atol=0)
    assert all(x.requires_grad and x.data_ptr() != gates[name].data_ptr() for name, x in gates_of(model).items())


@pytest.mark.parametrize("shard_size", ["10GB", "20KB"])
def test_gates_are_trained_saved_and_loaded_again(shard_size, tmp_path):
    model = wan()
    enable_vsa(model, 0.5, "zeros")
    assert [bool(x.any()) for x in gates_of(model).values()] == [False] * 4
    step(model).square().mean().backward()
    torch.optim.Adam(model.parameters(), lr=0.01).step()
    assert [bool(x.any()) for x in gates_of(model).values()] == [True] * 4
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    if shard_size == "20KB":
        in_a_file(random_gates(), tmp_path)  # The index does not name it.

    loaded = diffusers.WanTransformer3DModel.from_pretrained(tmp_path)
    enable_vsa(loaded, 0.5, tmp_path)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_close(step(loaded), step(model))


def test_gates_in_8_bits_take_the_models_dtype():
    model, gates = wan().bfloat16(), {name: x.to(torch.float8_e4m3fn) for name, x in random_gates().items()}
    enable_vsa(model, gates=gates | {f"{LAST}.scale_weight": torch.tensor(3.0)})
    scaled = {name: (x.float() * (3 if name == f"{LAST}.weight" else 1)).bfloat16() for name, x in gates.items()}
    assert_close(gates_of(model), scaled, rtol=0, atol=0)


def test_gates_in_a_gguf_file_take_the_models_dtype(tmp_path):
    model, writer = wan().bfloat16(), gguf.GGUFWriter(tmp_path / "model.gguf", "wan")
    for name, x in random_gates().items():
        writer.add_tensor(name, x.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    enable_vsa(model, gates=tmp_path / "model.gguf")
    assert_close(gates_of(model), {name: x.bfloat16() for name, x in random_gates().items()}, rtol=0, atol=0)


def test_the_gate_is_the_module_that_the_block_holds_now():
    model, gates = wan(), random_gates(layers=[1])
    enable_vsa(model, 0.5, "zeros")
    model.blocks[1].to_gate_compress = torch.nn.Linear(32, 32)
    model.load_state_dict(gates, strict=False)
    assert_close(step(model), expected(wan(), clip(), (0.5, 0.5), gates))


@pytest.mark.parametrize(
    ("gates", "error", "message"),
    [
        (random_gates(layers=[0]), ValueError, f"lacks {LAST}.weight"),
        ({n: x for n, x in random_gates().items() if n != f"{LAST}.bias"}, ValueError, f"lacks {LAST}.bias"),
        (random_gates() | {f"{LAST}.weight": torch.ones(32)}, ValueError, rf"{LAST}.weight.*\(32, 32\).*got \(32,\)"),
        (random_gates() | {f"{LAST}.bias": torch.ones(32, dtype=torch.int8)}, TypeError, f"{LAST}.bias.*int8"),
        (random_gates() | {f"{LAST}.bias": torch.ones(32, device="meta")}, ValueError, f"{LAST}.bias on the meta"),
        (random_gates(layers=range(3)), ValueError, "blocks.2.to_gate_compress.*has 2 blocks"),
        (random_gates() | {f"ema.{LAST}.bias": torch.ones(32)}, ValueError, f"{LAST}.bias twice"),
        ({"proj_out.bias": torch.ones(16)}, ValueError, "holds no blocks.0.to_gate_compress.weight.*gates='zeros'"),
    ],
)
def test_gates_that_do_not_fit_are_named_and_change_nothing(gates, error, message):
    model = wan()
    before = snapshot(model)
    with pytest.raises(error, match=message):
        enable_vsa(model, gates=gates)
    assert snapshot(model) == before


@pytest.mark.parametrize(
    ("name", "text", "error", "message"),
    [
        ("model_index.json", "{}", FileNotFoundError, "has no .safetensors file.*transformer/"),
        ("model.safetensors", "cut short", ValueError, "model.safetensors is not a whole safetensors file"),
        ("model.safetensors.index.json", "{}", ValueError, "index.json is not JSON with a weight_map"),
        (
            "model.safetensors.index.json",
            f'{{"weight_map": {{"{LAST}.bias": "lost"}}}}',
            FileNotFoundError,
            "lost does",
        ),
    ],
)
def test_a_broken_folder_names_the_file(name, text, error, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(error, match=message):
        enable_vsa(wan(), gates=tmp_path)


def test_a_meta_model_takes_zeros_but_no_values():
    model = wan().to("meta")
    with pytest.raises(RuntimeError, match="meta device"):
        enable_vsa(model, gates=random_gates())
    enable_vsa(model, gates="zeros")
    assert [x.is_meta for x in gates_of(model).values()] == [True] * 4
