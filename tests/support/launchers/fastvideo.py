import torch

from tileway.integrations.fastvideo.qat import triton as general
from tileway.ops.qat import triton as tuned
from tileway.ops.qat.interface import Settings

# Head size and dtype, the same as in `qat.py`, so that the dq kernel is compiled once for both.
VARIANTS = {80: (128, torch.bfloat16), 90: (16, torch.float16), 100: (256, torch.float16), 120: (256, torch.float16)}


def call(chip, batch, heads, tiling):
    tuned.major_of = lambda _: chip // 10
    dim, dtype = VARIANTS[chip]
    x = torch.empty(batch, tiling.num_tokens, heads, dim, dtype=dtype)
    settings, rounding = Settings(batch == 2, 1.0, 32, "normalized"), heads % 4
    _, *saved = general.attend((x, x, x), settings, rounding)
    general.attend_backward(x, (x, x, x), *saved, settings, rounding)
