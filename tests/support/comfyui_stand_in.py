"""The least of ComfyUI's interface that the nodes call, with a toy network. `support.comfyui` has the real program."""

import copy
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from tileway.integrations.comfyui.hook import HOOK

HEADS, WIDTH = 2, 32
GRID = (5, 6, 7)


def backend(q, k, v, heads, **_):
    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def hooked(q, k, v, options):
    attend = partial(options[HOOK], backend) if HOOK in options else backend
    return attend(q, k, v, heads=HEADS, transformer_options=options)


class WanSelfAttention(nn.Linear):
    def qkv(self, x):
        return F.linear(x, self.weight).chunk(3, -1)

    def forward(self, x, freqs, transformer_options):
        return hooked(*self.qkv(x), transformer_options)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.self_attn = WanSelfAttention(WIDTH, 3 * WIDTH, bias=False)

    def forward(self, x, txt, options):
        x = x + self.self_attn(x, None, transformer_options=options)
        return x + hooked(x, txt, txt, options)


class Network(nn.Module):
    dim, patch_size = WIDTH, (1, 2, 2)

    def __init__(self, stacks):
        super().__init__()
        torch.manual_seed(0)
        for name, kinds in stacks.items():
            self.add_module(name, nn.ModuleList(kind() for kind in kinds))

    def forward(self, x, t, concat, txt, control, options):
        x = x[..., ::2, ::2].flatten(2).transpose(1, 2)
        for stack in self.children():
            for block in stack:
                x = block(x, txt=txt, options=options)
        return x


class Model:
    """A `ModelPatcher`, and with `sample` a sampler."""

    load_device = offload_device = torch.device("cpu")

    def __init__(self, **stacks):
        self.network = Network(stacks or {"blocks": [Block] * 3})
        self.model_options = {"transformer_options": {}}
        self.wrappers = {"outer_sample": {}, "apply_model": {}}
        self.additional_models = {}

    def clone(self):
        clone = copy.copy(self)
        clone.model_options = copy.deepcopy(self.model_options)
        clone.wrappers = {kind: dict(each) for kind, each in self.wrappers.items()}
        clone.additional_models = dict(self.additional_models)
        return clone

    def get_model_object(self, name):
        return {"diffusion_model": self.network, "manual_cast_dtype": torch.float32}[name]

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers[kind].setdefault(key, []).append(wrapper)

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers[kind].pop(key, None)

    def set_additional_models(self, key, models):
        self.additional_models[key] = models

    @torch.no_grad()
    def sample(self, steps=1, **options):
        """The network's result at each step, always for the same latent."""
        schedule = torch.linspace(1, 0, steps + 1) ** 0.2
        options |= self.model_options["transformer_options"] | {"sample_sigmas": schedule, "wrappers": self.wrappers}
        forward = partial(self._wrapped("apply_model", self.network), latent(), None, None, prompt(), None)
        run = self._wrapped("outer_sample", lambda: [forward(options | {"sigmas": x[None]}) for x in schedule[:-1]])
        return torch.stack(run())

    def _wrapped(self, kind, function):
        for wrapper in [each for wrappers in self.wrappers[kind].values() for each in wrappers]:
            executor = partial(function)
            executor.class_obj = SimpleNamespace(diffusion_model=self.network)
            function = partial(wrapper, executor)
        return function


def latent():
    frames, height, width = GRID
    return torch.randn(1, WIDTH, frames, 2 * height - 1, 2 * width, generator=torch.Generator().manual_seed(1))


def prompt():
    return torch.randn(1, 5, WIDTH, generator=torch.Generator().manual_seed(2))
