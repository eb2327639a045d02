"""Finds a file of gates among ComfyUI's models, and makes a model of them that ComfyUI loads and offloads."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torch import nn

from tileway.integrations.gate_files import GATE, gate_weights, read_gates

_FOLDERS = ("diffusion_models", "checkpoints", "unet_gguf")  # The last exists beside the nodes that load GGUF.
_SUFFIXES = (".safetensors", ".sft", ".gguf")


def file_names() -> list[str]:
    return list(_folders_of_files())


def load(name: str, model: Any, *, blocks: int, width: int) -> Any:
    """A `ModelPatcher` whose model is the list of every block's gate, in the dtype that `model` computes in."""
    import comfy.model_patcher
    import comfy.ops

    stored = read_gates([_path(name)])
    if not stored:
        raise ValueError(
            f"gates: {name} holds no blocks.0.{GATE}.weight, nor any other layer's. Choose the checkpoint as it was "
            "trained for VSA, or use TilewayAttention for one that was not"
        )
    dtype = model.get_model_object("manual_cast_dtype") or model.model_dtype()
    gates = nn.ModuleList()
    for _, weight, bias in gate_weights(stored, blocks=blocks, width=width):
        # This class brings its weights to each input's device and dtype, so it also works while it is offloaded.
        gate = comfy.ops.manual_cast.Linear(width, width, device="meta", dtype=dtype)
        gate.weight, gate.bias = (
            nn.Parameter(x.to(model.offload_device, dtype, copy=True), requires_grad=False) for x in (weight, bias)
        )
        gates.append(gate)
    return comfy.model_patcher.ModelPatcher(gates, load_device=model.load_device, offload_device=model.offload_device)


def _folders_of_files() -> dict[str, str]:
    """Each file's name, and the first folder that has it."""
    import folder_paths

    found: dict[str, str] = {}
    for folder in filter(folder_paths.folder_names_and_paths.__contains__, _FOLDERS):
        for name in folder_paths.get_filename_list(folder):
            if name.lower().endswith(_SUFFIXES):
                found.setdefault(name, folder)
    return found


def _path(name: str) -> Path:
    if Path(name).is_absolute():
        return Path(name)

    import folder_paths

    if folder := _folders_of_files().get(name):
        return Path(folder_paths.get_full_path_or_raise(folder, name))
    raise FileNotFoundError(f"gates: {name} is in neither models/diffusion_models nor models/checkpoints")
