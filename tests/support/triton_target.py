"""Compiles the kernels of the Triton routes for a chip, with no GPU: `python -m support.triton_target 90 [MODULE…]`.

It calls the routes on CPU tensors, with each launch turned into a compilation, so Triton specialises the arguments just
as it does in use. It prints a JSON list of the distinct compilations. The interpreter must be off.
"""

import json
import pkgutil
import re
import sys
from importlib import import_module

import triton
from triton.backends.compiler import GPUTarget

from support import launchers
from tileway.kernels_triton.common import launch
from tileway.ops.block_sparse.tiling import Tiling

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
    """Call it before a route is imported. Returns the dictionary that will collect the compiled kernels."""
    compiled = {}

    def compile_only(kernel, _device, programs, *args, **options):
        binary = kernel.warmup(*args, grid=(programs,), **options)
        compiled[binary.hash] = binary

    triton.runtime.driver.set_active(AbsentDriver(capability))
    launch.launch = compile_only
    return compiled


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
    chip, names = int(sys.argv[1]), sys.argv[2:] or [module.name for module in pkgutil.iter_modules(launchers.__path__)]
    kernels, variants = compile_instead_of_launching(chip), set()
    for shape in SHAPES:
        for name in names:
            import_module(f"support.launchers.{name}").call(chip, *shape)
        variants = variants or set(kernels)
    print(json.dumps([report(kernel, key not in variants) for key, kernel in kernels.items()]))
