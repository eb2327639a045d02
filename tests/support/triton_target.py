"""Compiles the kernels of the Triton routes for a chip, with no GPU: `python -m support.triton_target 90`.

It calls the routes on CPU tensors, with each launch turned into a compilation, so Triton specialises the arguments just
as it does in use. It prints a JSON list of the distinct compilations. The interpreter must be off.
"""

import json
import re
import sys
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from tileway.ops.qat import switches
from tileway.ops.qat import triton as qat
from tileway.ops.qat.backend import Settings
from tileway.ops.vsa import triton as route
from tileway.ops.vsa.backend import Gated, Pattern
from tileway.ops.vsa.layout import Tiling

# Between them, lengths and counts are 1, odd, and multiples of 16: the cases that Triton tells apart by default.
SHAPES = (
    (1, 1, Tiling((1, 1, 1), (4, 4, 4), ())),
    (2, 3, Tiling((5, 7, 9), (4, 4, 8), (7,))),
    (16, 16, Tiling((4, 16, 64), (4, 8, 8), ())),
)
# Head size, dtype, causal, long. SM80 and SM120 share their schedules, so they share the work: a variant takes 8 s.
TRAINING, LARGEST = (128, torch.bfloat16, False, True), (256, torch.float16, True, False)
QAT_VARIANTS = {
    80: [TRAINING],
    90: [(16, torch.float16, True, False)],
    100: [TRAINING, (128, torch.bfloat16, False, False), LARGEST],
    120: [LARGEST],
}


class AbsentDriver:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, _device):
        return 0


def compile_instead_of_launching(capability):
    """Returns the dictionary that will collect the compiled kernels."""
    compiled = {}

    def launch(kernel, _device, programs, *args, **options):
        binary = kernel.warmup(*args, grid=(programs,), **options)
        compiled[binary.hash] = binary

    triton.runtime.driver.set_active(AbsentDriver(capability))
    route.launch = qat.launch = launch
    qat._major = lambda _: capability // 10
    return compiled


def call_every_kernel(batch, heads, tiling, dim=128, dtype=torch.bfloat16):
    x = torch.empty(batch, tiling.num_tokens, heads, dim, dtype=dtype)
    means = route.tile_mean((x, x, x), tiling, None)
    route.tile_mean_backward(means[0], tiling, None)
    chosen = route.pack(torch.ones(batch, heads, tiling.num_tiles, tiling.num_tiles, dtype=torch.bool))
    route.choose(means[0], means[1], 1.0, 1, 0, chosen)
    route.topk_mask(x, 1)
    pattern, gated = Pattern(tiling, tiling, chosen), Gated(x, means[0].float())
    result = route.attend((x, x, x), pattern, 1.0, gated, dtype)
    route.attend_backward(x, (x, x, x), result, pattern, 1.0, means.unbind())
    route.gate_backward(x, gated, tiling, True)


def call_other_variants():
    """The other side of each flag, at the other head size and dtype."""
    x, tiling = torch.empty(1, 64, 1, 64, dtype=torch.float16), Tiling.blocks(64, 64)
    pattern, gated = Pattern(tiling, tiling), Gated(0.5, x[:, :1].float())
    result = route.attend((x, x, x), pattern, -1.0, gated, torch.float32)
    route.attend_backward(x, (x, x, x), result, pattern, -1.0)
    route.gate_backward(x, gated, tiling, False)
    route.tile_mean((x[..., :24],), tiling, None)


def call_qat(batch, heads, tokens, dim, dtype, causal, long):
    x, settings = torch.empty(batch, tokens, heads, dim, dtype=dtype), Settings(causal, 1.0, 128, "row_max")
    _, *saved = qat.attend((x, x, x), settings, True, long)
    with patch.object(switches, "wide_backward", return_value=long):
        qat.attend_backward(x, (x, x, x), *saved, settings)


def report(kernel, is_repeat):
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "tensor_memory": getattr(kernel.metadata, "tmem_size", None) or 0,
        # With a rounding mode, ptxas leaves an operation as it is written.
        "loose_arithmetic": sorted(set(re.findall(r"\b(?:add|sub|mul)(?:(?:\.rn)?\.ftz)?\.f32", kernel.asm["ptx"]))),
        "prefetches": "cp.async.cg" in kernel.asm["ptx"],  # the 16-byte form
        "is_repeat": is_repeat,
    }


if __name__ == "__main__":
    chip = int(sys.argv[1])
    kernels, variants = compile_instead_of_launching(chip), set()
    call_other_variants()
    for batch, heads, tiling in SHAPES:
        call_every_kernel(batch, heads, tiling)
        for variant in QAT_VARIANTS[chip]:
            call_qat(batch, heads, tiling.num_tokens, *variant)
        variants = variants or set(kernels)
    print(json.dumps([report(kernel, key not in variants) for key, kernel in kernels.items()]))
