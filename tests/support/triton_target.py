"""Compiles the kernels of the `triton` route for a chip, with no GPU: `python -m support.triton_target 90`.

It calls the route on CPU tensors, with each launch turned into a compilation, so Triton specialises the arguments just
as it does in use. It prints a JSON list of the distinct compilations. The interpreter must be off.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from tileway.ops.vsa import triton as route
from tileway.ops.vsa.backend import Gated, Pattern
from tileway.ops.vsa.layout import Tiling

# Between them, lengths and counts are 1, odd, and multiples of 16: the cases that Triton tells apart by default.
SHAPES = (
    (1, 1, Tiling((1, 1, 1), (4, 4, 4), ())),
    (2, 3, Tiling((5, 7, 9), (4, 4, 8), (7,))),
    (16, 16, Tiling((4, 16, 64), (4, 8, 8), ())),
)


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
    route.launch = launch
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


def report(kernel, is_repeat):
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "prefetches": "cp.async.cg" in kernel.asm["ptx"],  # the 16-byte form
        "is_repeat": is_repeat,
    }


if __name__ == "__main__":
    kernels = compile_instead_of_launching(int(sys.argv[1]))
    call_other_variants()
    call_every_kernel(*SHAPES[0])
    variants = set(kernels)
    for shape in SHAPES[1:]:
        call_every_kernel(*shape)
    print(json.dumps([report(kernel, key not in variants) for key, kernel in kernels.items()]))
