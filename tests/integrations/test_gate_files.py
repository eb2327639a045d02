"""Gates in 8 bits and in GGUF files, read without a host."""

import sys

import gguf
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from tileway.integrations.gate_files import gate_weights, has_gates, read_gates

NAME = "model.diffusion_model.blocks.0.to_gate_compress"
WEIGHT, BIAS = torch.randn(33, 32, generator=torch.Generator().manual_seed(0)).split([32, 1])
FLOAT8 = torch.float8_e4m3fn


def read(source):
    [(layer, weight, bias)] = gate_weights(read_gates(source), blocks=1, width=32)
    assert layer == 0
    return weight, bias


def stored(**parts):
    return {f"{NAME}.{part}": x for part, x in ({"weight": WEIGHT.to(FLOAT8), "bias": BIAS[0]} | parts).items()}


def write_gguf(file, kind, name=NAME):
    writer = gguf.GGUFWriter(file, "wan")
    writer.add_tensor(f"{name}.bias", BIAS[0].numpy())
    writer.add_tensor(f"{name}.weight", gguf.quantize(WEIGHT.numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


@pytest.mark.parametrize("dtype", [FLOAT8, torch.float8_e5m2])
def test_8_bits_without_a_scale(dtype, tmp_path):
    save_file(stored(weight=WEIGHT.to(dtype), bias=BIAS[0].to(dtype)), tmp_path / "model")
    assert_close(read([tmp_path / "model"]), (WEIGHT.to(dtype).float(), BIAS[0].to(dtype).float()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("weight_scale", ()),
        ("scale_weight", (1,)),
        ("weight_scale", (32,)),
        ("weight_scale", (32, 1)),
        ("weight_scale_inv", (2, 4)),
    ],
)
def test_a_scale_multiplies_its_part_of_the_weight(name, shape, tmp_path):
    scale = torch.rand(shape)
    save_file(stored(**{name: scale}, input_scale=torch.tensor(7.0)), tmp_path / "model")
    grid = scale.reshape((*shape, 1, 1)[:2])
    spread = torch.kron(grid, torch.ones(32 // grid.shape[0], 32 // grid.shape[1]))
    assert_close(read([tmp_path / "model"]), (WEIGHT.to(FLOAT8).float() * spread, BIAS[0]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("parts", "error", "message"),
    [
        ({"scale": torch.ones(())}, ValueError, "compress.scale, of a quantisation that tileway does not know"),
        ({"weight_scale": torch.ones(()), "scale_weight": torch.ones(())}, ValueError, "scale_weight, of a quant"),
        ({"weight_scale": torch.ones(5)}, ValueError, r"weight_scale must divide .* got \(5,\)"),
        ({"weight_scale": torch.ones(32, 1, dtype=torch.uint8)}, TypeError, "weight_scale must be .*uint8"),
    ],
)
def test_an_unknown_quantisation_is_refused(parts, error, message):
    with pytest.raises(error, match=message):
        read(stored(**parts))


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_0"])
def test_gguf(kind, tmp_path):
    kind = gguf.GGMLQuantizationType[kind]
    rounded = torch.from_numpy(gguf.dequantize(gguf.quantize(WEIGHT.numpy(), kind), kind))
    assert_close(read([write_gguf(tmp_path / "model", kind)]), (rounded, BIAS[0]), rtol=0, atol=0)


@pytest.mark.parametrize("length", [4, 30, 150, 1000])
def test_a_gguf_file_that_is_cut_short(length, tmp_path):
    file = write_gguf(tmp_path / "model", gguf.GGMLQuantizationType.F32)
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(ValueError, match="model is not a whole GGUF file"):
        read([file])


def test_gguf_without_its_package(tmp_path, monkeypatch):
    file = write_gguf(tmp_path / "model", gguf.GGMLQuantizationType.F32)
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match="pip install gguf"):
        read([file])


@pytest.mark.parametrize(("name", "expected"), [(NAME, True), ("vace_blocks.0.to_gate_compress", False)])
def test_whether_a_file_has_gates(name, expected, tmp_path):
    save_file({f"{name}.bias": BIAS}, tmp_path / "plain")
    files = tmp_path / "plain", write_gguf(tmp_path / "gguf", gguf.GGMLQuantizationType.F32, name)
    assert [has_gates([file]) for file in files] == [expected] * 2
