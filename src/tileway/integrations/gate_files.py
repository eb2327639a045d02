"""Reads the gates of a Wan checkpoint that was trained for VSA, which its hosts drop on loading. It needs no host."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from tileway.ops import validate

GATE = "to_gate_compress"
# A prefix is allowed: wrappers and trainers add their own to a state dict's names.
GATE_KEY = re.compile(rf"(?:^|\.)blocks\.(\d+)\.{GATE}\.(.+)$")

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_SCALES = ("weight_scale", "scale_weight", "weight_scale_inv")  # Whatever its name, a scale multiplies the weight.
_UNUSED = ("input_scale", "scale_input", "comfy_quant")  # These only serve a matmul in 8 bits.

Stored = dict[int, dict[str, object]]  # For each layer, the entries below its gate's name, such as "weight".


def read_gates(source: Mapping[str, object] | Iterable[str | os.PathLike[str]]) -> Stored:
    """The gates in a state dict, or in a list of safetensors or GGUF files. No other tensor is read."""
    entries = source.items() if isinstance(source, Mapping) else (x for file in source for x in _entries(Path(file)))
    stored: Stored = {}
    for key, value in entries:
        if match := GATE_KEY.search(str(key)):
            parts = stored.setdefault(int(match[1]), {})
            if match[2] in parts:
                name = match[0].lstrip(".")
                raise ValueError(f"gates holds {name} twice: pass the weights of one model, in one variant")
            parts[match[2]] = value
    return stored


def gate_weights(
    stored: Stored, *, blocks: int, width: int, optional: Collection[int] = ()
) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each layer with its gate's weight and bias, checked against the model. Only `optional` layers may lack them.

    Quantised values come as float32, one layer at a time, so that the caller can cast each before the next is made.
    """
    if stored and max(stored) >= blocks:
        extra = min(layer for layer in stored if layer >= blocks)
        raise ValueError(
            f"gates holds blocks.{extra}.{GATE}, but the model has {blocks} blocks: is it another model's?"
        )
    for layer in range(blocks):
        if layer in stored or layer not in optional:
            name, parts = f"blocks.{layer}.{GATE}", _unwrapped(stored.get(layer, {}))
            weight, bias = _values(name, parts, "weight", (width, width)), _values(name, parts, "bias", (width,))
            yield layer, _scaled(name, parts, weight), bias.float() if bias.dtype in _FLOAT8 else bias


def has_gates(files: Iterable[Path]) -> bool:
    """Whether these safetensors or GGUF files name a gate. Only their headers are read."""
    return any(next(_entries(file, values=False), None) is not None for file in files)


def _unwrapped(parts: Mapping[str, object]) -> Mapping[str, object]:
    """A gate that trained with one adapter stays in peft's wrapper, even after diffusers' `unload_lora`."""
    trained = {part.rpartition(".")[2]: x for part, x in parts.items() if part.startswith("modules_to_save.")}
    adapters = {part.rpartition(".")[0] for part in parts if part.startswith("modules_to_save.")}
    return trained if len(adapters) == 1 else parts


def _values(prefix: str, parts: Mapping[str, object], part: str, shape: tuple[int, ...]) -> Tensor:
    name = f"{prefix}.{part}"
    if part not in parts:
        beside = f", though it has {prefix}.{min(parts)}" if parts else ""
        raise ValueError(f"gates lacks {name}{beside}: each layer that skips tiles needs a weight and a bias")
    tensor = _tensor(name, parts[part], validate.FLOATS + _FLOAT8)
    validate.shape(name, tensor, shape, "the model's width")
    return tensor


def _tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    tensor = validate.tensor(name, value() if callable(value) else value, dtypes)
    if tensor.is_meta:
        raise ValueError(f"gates holds {name} on the meta device, without values: pass the checkpoint's files")
    return tensor.detach()


def _scaled(prefix: str, parts: Mapping[str, object], weight: Tensor) -> Tensor:
    """The weight times its scale, which is one number, one for each row, or one for each of a grid of blocks."""
    scales = [part for part in _SCALES if part in parts]
    if weight.dtype not in _FLOAT8 and not scales:
        return weight
    if unknown := parts.keys() - {"weight", "bias", *scales[:1], *_UNUSED}:
        raise ValueError(
            f"gates holds {prefix}.{min(unknown)}, of a quantisation that tileway does not know: "
            "pass the gates of the unquantised checkpoint"
        )
    if not scales:
        return weight.float()
    name = f"{prefix}.{scales[0]}"
    scale = _tensor(name, parts[scales[0]], validate.FLOATS)
    rows, columns = (*scale.shape, 1, 1)[:2]
    if scale.dim() > 2 or scale.numel() == 0 or len(weight) % rows or len(weight) % columns:
        raise ValueError(f"{name} must divide a weight of {tuple(weight.shape)} evenly, got {tuple(scale.shape)}")
    blocked = weight.float().reshape(rows, len(weight) // rows, columns, -1)
    return (blocked * scale.to(blocked).reshape(rows, 1, columns, 1)).reshape(weight.shape)


def _entries(file: Path, *, values: bool = True) -> Iterator[tuple[str, object]]:
    if not file.is_file():
        raise FileNotFoundError(f"gates: {file} does not exist")
    with file.open("rb") as stream:
        is_gguf = stream.read(4) == b"GGUF"
    return _gguf_entries(file) if is_gguf else _safetensors_entries(file, values)


def _safetensors_entries(file: Path, values: bool) -> Iterator[tuple[str, object]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(file, framework="pt") as shard:
            for key in filter(GATE_KEY.search, shard.keys()):
                yield key, shard.get_tensor(key) if values else None
    except SafetensorError as error:
        raise ValueError(f"gates: {file} is not a whole safetensors file, nor a GGUF file ({error})") from error


def _gguf_entries(file: Path) -> Iterator[tuple[str, object]]:
    """Each value is a function that dequantises it: all of a large model's gates in float32 would take gigabytes."""
    try:
        from gguf import GGUFReader, dequantize
    except ImportError as error:
        raise ImportError(f"gates: reading {file} needs the gguf package: pip install gguf") from error

    try:
        tensors = GGUFReader(file).tensors
    except (ValueError, IndexError) as error:
        raise ValueError(f"gates: {file} is not a whole GGUF file ({error})") from error
    for each in tensors:
        if GATE_KEY.search(each.name):
            yield each.name, lambda each=each: torch.tensor(dequantize(each.data, each.tensor_type))
