"""One step of `decode_attention.py`: from the numbers of some keys to their rows and their scores."""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import cells
from tileway.kernels_triton.common.scalars import integers


@triton.jit
def look_up(table, form, keys, is_wanted, page_size, pages):
    """Each key's page, its place there, and whether that page exists."""
    entry = (keys.to(tl.uint32) // page_size.to(tl.uint32)).to(tl.int32)
    page = integers(table, form, entry, is_wanted)
    return page.to(tl.int32), keys - entry * page_size, (page >= 0) & (page < pages)


@triton.jit
def load_cache(x, page, place, head, channels, mask, TYPE: tl.constexpr, HAS_FP8: tl.constexpr):
    """Rows in `TYPE`, zeros where masked. An fp8 cache arrives as bytes, since SM80 lacks the type."""
    rows = tl.load(cells(x, page[:, None], place[:, None], head, channels[None, :]), mask=mask[:, None], other=0)
    if rows.dtype == tl.uint8:
        if HAS_FP8:
            rows = rows.to(tl.float8e4nv, bitcast=True)
        else:  # under fp16's sign, the seven other bits make 2⁻⁸ of the value, subnormals included
            bits = rows.to(tl.uint16)
            bits = tl.where(bits & 0x7F == 0x7F, 0x7E00, (bits >> 7 << 15) | ((bits & 0x7F) << 7))
            rows = bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    return rows.to(TYPE)


@triton.jit
def capped(scores, softcap):
    """`softcap · tanh(scores / softcap)`. Near 0 the closed form cancels, and a large cap would magnify that."""
    size = tl.abs(scores) * (1 / softcap)
    decay, square = tl.exp(-2 * size), size * size
    far = tl.where(scores < 0, -softcap, softcap) * (1 - decay) / (1 + decay)
    return tl.where(size < 0.125, scores * (1 + square * (square * (2 / 15) - 1 / 3)), far)


@triton.jit
def add_products(total, weights, values, never):
    """With each weight as two 16-bit terms: rounding it to one would be the largest error in the result."""
    high = weights.to(values.dtype)
    low = (weights - high.to(tl.float32)).to(values.dtype)
    total = tl.dot(low, values, total)
    if total.shape[0] >= 64 and total.shape[1] > 128:
        # Triton shares a product that feeds another among warps by rows alone, which spills. A branch hides the link.
        if never:
            total = -total
    return tl.dot(high, values, total)
