"""Finds, loads and stores the rows of a KV cache. An fp8 cache arrives as bytes, since SM80 lacks the type."""

import triton
import triton.language as tl

from tileway.kernels_triton.common.scalars import load_ints
from tileway.kernels_triton.decode.heads import head_addresses


@triton.jit
def locate(keys, mask, batch, table, table_form, page_size, pages, PAGED: tl.constexpr):
    """Returns each key's page, its slot there, and whether that page exists. Without a table, a sequence is a page."""
    if PAGED:
        entry = (keys.to(tl.uint32) // page_size.to(tl.uint32)).to(tl.int32)
        page = load_ints(table, table_form, entry, mask)
        place = page.to(tl.int32), keys - entry * page_size, (page >= 0) & (page < pages)
    else:
        place = tl.full((1,), batch, tl.int32), keys, tl.full(keys.shape, True, tl.int1)
    return place


@triton.jit
def _from_e4m3(codes):
    """Converts fp8 bytes to fp32. Moved into an fp16's exponent and fraction, their bits make 2⁻⁸ of the value."""
    bits = codes.to(tl.uint16)
    bits = tl.where(bits & 0x7F == 0x7F, 0x7E00, (bits >> 7 << 15) | ((bits & 0x7F) << 7))
    return bits.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256


@triton.jit
def _to_e4m3(x):
    """Rounds fp32 to the nearest fp8, ties to even. It saturates at ±448, and keeps NaN."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    # A normal number drops 20 bits of its fraction, and the bias of its exponent goes from 127 to 7.
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # Subnormals are 2⁻⁹ apart, as fp32 is at 2¹⁴, so the addition rounds them.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF
    codes = tl.where(x != x, 0x7F, tl.where(size < 0.015625, subnormal, normal))
    return (codes | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def load_cache(x, page, slot, head, channels, mask, TYPE: tl.constexpr, HAS_FP8: tl.constexpr):
    """Returns rows in `TYPE`, with zeros where they are masked."""
    rows = tl.load(head_addresses(x, page[:, None], slot[:, None], head, channels[None, :]), mask=mask, other=0)
    if rows.dtype == tl.uint8:
        if HAS_FP8:
            rows = rows.to(tl.float8e4nv, bitcast=True)
        else:
            rows = _from_e4m3(rows)
    return rows.to(TYPE)


@triton.jit
def store_cache(x, page, slot, head, channels, mask, rows, scale):
    """Stores `rows / scale` in an fp8 cache, where a scale of 0 counts as 1. Any other cache takes `rows` unscaled."""
    if x[0].dtype.element_ty == tl.uint8:
        rows = _to_e4m3(tl.div_rn(rows.to(tl.float32), tl.where(scale == 0, 1.0, scale)))
    tl.store(head_addresses(x, page[:, None], slot[:, None], head, channels[None, :]), rows, mask=mask)
