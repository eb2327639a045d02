"""Reads a checkpoint's gates, which diffusers drops on loading, and makes modules of them."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tileway.integrations.diffusers import host
from tileway.ops import validate

Gates = Mapping[str, Tensor] | str | os.PathLike[str]

GATE = "to_gate_compress"
# A prefix is allowed: wrappers and trainers add their own to a state dict's names.
_NAME = re.compile(rf"(?:^|\.)(blocks\.\d+\.{GATE}\.(?:weight|bias))$")


def gate_modules(gates: Gates, blocks: Sequence[Any], dense_layers: Collection[int]) -> dict[int, nn.Linear]:
    """Each layer's gate, not yet part of the model. Only a dense layer may be without one."""
    for block in blocks:
        host.validate_not_offloaded(block)
    # Neither quantisation nor layerwise casting touches a norm, so its weight has the dtype that the block computes in.
    likes = [block.attn1.norm_q.weight for block in blocks]
    if isinstance(gates, str) and gates == "zeros":
        return {layer: _zeros(like) for layer, like in enumerate(likes) if layer not in dense_layers}
    if any(like.is_meta for like in likes):
        raise RuntimeError("the model is on the meta device, where gates would lose their values: load it first")

    tensors = _read(gates)
    modules = {}
    for layer, like in enumerate(likes):
        prefix = f"blocks.{layer}.{GATE}"
        found = {part: tensors.pop(name) for part in ("weight", "bias") if (name := f"{prefix}.{part}") in tensors}
        if found or layer not in dense_layers:
            modules[layer] = _loaded(prefix, found, like)
    if tensors:
        raise ValueError(f"gates holds {min(tensors)}, but the model has {len(blocks)} blocks: is it another model's?")
    return modules


def _zeros(like: Tensor) -> nn.Linear:
    # Made on the meta device, which draws no random numbers.
    gate = nn.Linear(len(like), len(like), device="meta", dtype=like.dtype).to_empty(device=like.device)
    nn.init.zeros_(gate.weight)
    nn.init.zeros_(gate.bias)
    return gate


@torch.no_grad()
def _loaded(prefix: str, found: Mapping[str, object], like: Tensor) -> nn.Linear:
    gate = _zeros(like)
    for part, parameter in gate.named_parameters():
        name = f"{prefix}.{part}"
        if part not in found:
            raise ValueError(f"gates lacks {name}: each layer needs a weight and a bias, or a place in dense_layers")
        tensor = validate.tensor(name, found[part], validate.FLOATS)
        validate.shape(name, tensor, parameter.shape, "the model's width")
        if tensor.is_meta:
            raise ValueError(f"gates holds {name} on the meta device, without values: pass the checkpoint's folder")
        parameter.copy_(tensor)
    return gate


def _read(gates: object) -> dict[str, object]:
    entries: Iterator[tuple[str, object]]
    if isinstance(gates, Mapping):
        entries = iter(gates.items())
    elif isinstance(gates, (str, os.PathLike)):
        entries = _stored(Path(gates).expanduser())
    else:
        raise TypeError(f"gates must be a state dict, a path, 'zeros' or None, got {type(gates).__name__}")
    tensors = {}
    for key, tensor in entries:
        if match := _NAME.search(str(key)):
            if match[1] in tensors:
                raise ValueError(f"gates holds {match[1]} twice: pass the weights of one model, in one variant")
            tensors[match[1]] = tensor
    if not tensors:
        raise ValueError(
            f"gates holds no blocks.0.{GATE}.weight, nor any other layer's: for a checkpoint that was not trained for "
            "VSA, pass gates=None to run it or gates='zeros' to fine-tune it"
        )
    return tensors


def _stored(path: Path) -> Iterator[tuple[str, Tensor]]:
    """The gates in a file or folder. No other tensor is read."""
    from safetensors import SafetensorError, safe_open

    for file in _shards(path) if path.is_dir() else [path]:
        if not file.is_file():
            raise FileNotFoundError(f"gates: {file} does not exist. Pass a local safetensors file, or their folder")
        try:
            with safe_open(file, framework="pt") as shard:
                yield from ((key, shard.get_tensor(key)) for key in filter(_NAME.search, shard.keys()))
        except SafetensorError as error:
            raise ValueError(f"gates: {file} is not a whole safetensors file ({error})") from error


def _shards(folder: Path) -> list[Path]:
    indices, files = list(folder.glob("*.safetensors.index.json")), sorted(folder.glob("*.safetensors"))
    if len(indices) == 1:
        try:
            places = json.loads(indices[0].read_text(encoding="utf-8"))["weight_map"]
            return sorted({folder / file for key, file in places.items() if _NAME.search(key)})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"gates: {indices[0]} is not JSON with a weight_map ({error})") from error
    if not files:
        raise FileNotFoundError(f"gates: {folder} has no .safetensors file. For a pipeline, pass its transformer/")
    return files
