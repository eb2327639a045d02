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

from tileway.ops.decode import backend as decode_backend
from tileway.ops.decode import triton as decode
from tileway.ops.draft import triton as draft
from tileway.ops.draft.backend import Attention, Markov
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
# Head size, query heads, the cache's dtype and its layout: each chip's tightest fits, and both ways of reading fp8.
DECODE_VARIANTS = {
    80: [(128, 4, torch.float8_e4m3fn, "paged"), (576, 128, torch.bfloat16, "apart")],
    90: [(64, 4, torch.float8_e4m3fn, "transposed"), (576, 128, torch.bfloat16, "paged")],
    100: [(128, 128, torch.bfloat16, "paged")],
    120: [(256, 4, torch.bfloat16, "apart")],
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
    route.launch = qat.launch = decode.launch = draft.launch = launch
    decode._chip = lambda _: (divmod(capability, 10), 1)  # so few processors that many heads always make tall units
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


def call_decode(batch, tokens, dim, heads, dtype, layout):
    """With one sequence it has no optional argument, and with more it has all, of a type that follows the batch."""
    q, k = torch.empty(batch, 1, heads, dim, dtype=torch.bfloat16), torch.empty(batch, 16 * tokens, 1, dim, dtype=dtype)
    v = k[..., :512] if layout == "paged" else torch.empty_like(k[..., :512])
    if layout == "transposed":
        v = torch.empty(batch, 1, dim, 16 * tokens, dtype=dtype).permute(0, 3, 1, 2)
    index = torch.empty(batch, dtype=torch.int32 if batch % 16 else torch.int64)
    number = torch.empty(heads, dtype=torch.float32 if batch % 16 else torch.float16)
    optional = [torch.empty(batch, 1, heads), index, index, None, number, number[0], number[:1]]
    tensors = decode_backend.Tensors(q, k, v, q[..., :512], *(optional if batch > 1 else [None] * 7))
    tensors = tensors._replace(page_table=index[:, None] if layout == "paged" else None)
    window, softcap = (batch, 30.0) if batch > 1 else (None, None)
    decode.prepare(tensors, decode_backend.Settings(window, softcap, 1.0, 1.0, 1.0, False))(tensors)


def call_short_kernels(batch, heads, words):
    x, base = torch.empty(batch, heads, heads, 512, dtype=torch.bfloat16), torch.empty(batch, words)
    index = torch.empty(batch, heads, dtype=torch.int32 if batch % 16 else torch.int64)
    decode.merge(x[None], torch.empty(1, batch, heads, heads), torch.empty(heads) if batch > 1 else None)
    attention = Attention(x, x[:, 0], index, *[index[:, 0]] * 3, x[:, 0], torch.empty(heads), x)
    draft.prepare_attention(attention, 1.0)(attention)
    weight = torch.empty(words, 256, dtype=torch.bfloat16)
    markov = Markov(base, index[:, 0], weight, weight, base)
    draft.prepare_markov(markov)(markov)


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
        for variant in DECODE_VARIANTS[chip]:
            call_decode(batch, tiling.num_tokens, *variant)
        call_short_kernels(batch, heads, tiling.num_tokens)
        variants = variants or set(kernels)
    print(json.dumps([report(kernel, key not in variants) for key, kernel in kernels.items()]))
