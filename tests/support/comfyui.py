"""The real ComfyUI at `COMFYUI_PATH`, on the CPU and with no server, and tiny random models of its classes."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest
import torch
from safetensors.torch import save_file

if not os.environ.get("COMFYUI_PATH"):
    pytest.skip("needs COMFYUI_PATH, the folder of a ComfyUI whose requirements are installed", allow_module_level=True)

WIDTH = 256  # ComfyUI takes a Wan's heads to be 128 wide.
LAYERS = 3
LATENT = (1, 16, 5, 11, 14)  # The height is padded, to a grid of 5×6×7.
STEPS = 4
# ComfyUI imports these for other models, and they must match torch's build.
_UNUSED = {"torchvision": ("ops", "transforms", "transforms.functional"), "torchaudio": ("functional", "transforms")}


def _imported():
    sys.path.append(str(Path(os.environ["COMFYUI_PATH"]).resolve()))
    import_module("transformers")  # It looks for torchvision on import, and must not find the stand-in.
    missing = [root for root in _UNUSED if find_spec(root) is None]
    stand_ins = [name for root in missing for name in (root, *(f"{root}.{each}" for each in _UNUSED[root]))]
    sys.modules.update(dict.fromkeys(stand_ins, MagicMock()))
    import_module("comfy.options").enable_args_parsing()
    try:
        with patch.object(sys, "argv", ["main.py", "--cpu", "--use-pytorch-cross-attention"]):
            return [import_module(name) for name in ("comfy", "folder_paths", "nodes")]
    finally:
        for name in stand_ins:
            del sys.modules[name]


comfy, folder_paths, nodes = _imported()


def randomized(network):
    generator = torch.Generator().manual_seed(0)
    for name, x in network.state_dict().items():
        is_norm = "norm" in name and x.dim() == 1 and not name.endswith("bias")
        x.copy_(
            torch.randn(x.shape, generator=generator) / x[0].numel() ** 0.5 * (0.1 if x.dim() == 1 else 1) + is_norm
        )
    return network.requires_grad_(False)


def wan_weights(kind="WanModel", **config):
    """A checkpoint as it is after training for VSA."""
    sizes = {"dim": WIDTH, "num_heads": WIDTH // 128, "ffn_dim": 32, "num_layers": LAYERS}
    network = getattr(comfy.ldm.wan.model, kind)(**sizes, **config, operations=comfy.ops.disable_weight_init)
    for block in network.blocks:
        block.to_gate_compress = torch.nn.Linear(WIDTH, WIDTH)
    return randomized(network).state_dict()


def saved(name, weights):
    save_file(weights, Path(folder_paths.get_folder_paths("diffusion_models")[0], name))
    folder_paths.filename_list_cache.clear()
    return name


@torch.inference_mode()  # ComfyUI runs every node so.
def loaded(name, weight_dtype="default"):
    return nodes.UNETLoader().load_unet(name, weight_dtype)[0]


def prompt(seed, **conditions):
    return [[torch.randn(1, 7, 4096, generator=torch.Generator().manual_seed(seed)), conditions]]


@torch.inference_mode()
def video(model, *, shape=LATENT, cfg=1.0, sampler="euler", steps=STEPS, **conditions):
    latent = {"samples": torch.zeros(shape)}
    prompts = prompt(1, **conditions), prompt(2, **conditions)
    return nodes.KSampler().sample(model, 0, steps, cfg, sampler, "simple", *prompts, latent)[0]["samples"]
