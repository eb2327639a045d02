import torch

from tileway.ops.decode import interface as decode_backend
from tileway.ops.decode import triton as decode
from tileway.ops.draft import triton as draft
from tileway.ops.draft.interface import Attention, Markov

# Head size, query heads, the cache's dtype and its layout: each chip's tightest fits, and both ways of reading fp8.
# The paged ones also write new tokens. Heads of 40 and 72 channels are padded, and aligned to 8 elements only.
DECODE_VARIANTS = {
    80: [
        (128, 4, torch.float8_e4m3fn, "paged"),
        (576, 128, torch.bfloat16, "apart"),
        (128, 64, torch.bfloat16, "transposed"),
        (40, 4, torch.bfloat16, "paged"),
    ],
    90: [
        (64, 4, torch.float8_e4m3fn, "transposed"),
        (72, 4, torch.float8_e4m3fn, "paged"),
        (576, 128, torch.bfloat16, "paged"),
    ],
    100: [(128, 128, torch.bfloat16, "paged")],
    120: [(256, 4, torch.bfloat16, "apart"), (512, 4, torch.bfloat16, "transposed")],
}


def call(chip, batch, heads, tiling):
    decode._chip = lambda _: (divmod(chip, 10), 1)  # so few processors that many heads always make tall units
    for variant in DECODE_VARIANTS[chip]:
        call_decode(batch, tiling.num_tokens, *variant)
    call_short_kernels(batch, heads, tiling.num_tokens)


def call_decode(batch, tokens, dim, heads, dtype, layout):
    """With one sequence it has no optional index or number, and with more all, of a type that follows the batch."""
    q, k = torch.empty(batch, 1, heads, dim, dtype=torch.bfloat16), torch.empty(batch, 16 * tokens, 1, dim, dtype=dtype)
    v = k[..., :512] if layout == "paged" else torch.empty_like(k[..., :512])
    if layout == "transposed":
        v = torch.empty(batch, 1, dim, 16 * tokens, dtype=dtype).permute(0, 3, 1, 2)
    index = torch.empty(batch, dtype=torch.int32 if batch % 16 else torch.int64)
    number = torch.empty(heads, dtype=torch.float32 if batch % 16 else torch.float16)
    optional = [torch.empty(batch, 1, heads), index, index, None, number, number[0], number[:1], index]
    new = (q[:, :, :1], q[:, :, :1, :512]) if layout == "paged" else (None, None)
    tensors = decode_backend.Tensors(q, k, v, q[..., :512], *(optional if batch > 1 else [None] * 8), *new)
    tensors = tensors._replace(page_table=index[:, None] if layout == "paged" else None)
    window, softcap = (batch, 30.0) if batch > 1 else (None, None)
    decode.prepare(tensors, decode_backend.Settings(window, softcap, 1.0, 1.0, 1.0, False))(tensors)


def call_short_kernels(batch, heads, words):
    x, base = torch.empty(batch, heads, heads, 512, dtype=torch.bfloat16), torch.empty(batch, words)
    index = torch.empty(batch, heads, dtype=torch.int32 if batch % 16 else torch.int64)
    decode.merge((x[None], torch.empty(1, batch, heads, heads), torch.empty(heads) if batch > 1 else None))
    attention = Attention(x, x[:, 0], index, *[index[:, 0]] * 3, x[:, 0], torch.empty(heads), x)
    draft.prepare_attention(attention, 1.0)(attention)
    weight = torch.empty(words, 256, dtype=torch.bfloat16)
    markov = Markov(base, index[:, 0], weight, weight, base)
    draft.prepare_markov(markov)(markov)
