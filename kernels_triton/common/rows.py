"""Loads and stores of the rows of a `[batch, seq, heads, dim]` tensor, which arrives as `launch.strided` packs it.

A vector of tokens names the rows. A token of -1 is padding.
"""

import triton
import triton.language as tl


@triton.jit
def addresses(x, batch, head, tokens, columns):
    """`tokens` and `columns` broadcast against each other."""
    base, batch_bytes, token_bytes, head_bytes = x
    start = base.to(tl.pointer_type(tl.int8)) + (batch.to(tl.int64) * batch_bytes + head.to(tl.int64) * head_bytes)
    # Unsigned factors make the 64-bit product one instruction, not four.
    if token_bytes.dtype == tl.int32:
        token_bytes = token_bytes.to(tl.uint32)
    return (start + tokens.to(tl.uint32).to(tl.int64) * token_bytes.to(tl.int64)).to(base.dtype) + columns


@triton.jit
def load_rows(x, batch, head, tokens, DIM: tl.constexpr, MASKED: tl.constexpr = True):
    """Padding reads as zeros. Without `MASKED`, there must be none."""
    ptrs = addresses(x, batch, head, tokens[:, None], tl.arange(0, DIM)[None, :])
    if MASKED:
        rows = tl.load(ptrs, mask=tokens[:, None] >= 0, other=0.0)
    else:
        rows = tl.load(ptrs)
    return rows


@triton.jit
def load_row(x, batch, head, token, DIM: tl.constexpr):
    """Returns one row in fp32, as `[1, DIM]`."""
    return tl.load(addresses(x, batch, head, token, tl.arange(0, DIM)[None, :])).to(tl.float32)


@triton.jit
def store_rows(x, batch, head, tokens, rows):
    ptrs = addresses(x, batch, head, tokens[:, None], tl.arange(0, rows.shape[1])[None, :])
    tl.store(ptrs, rows, mask=tokens[:, None] >= 0)


@triton.jit
def element_addresses(x, batch, token, head, channel):
    """Addresses a tensor of any layout, which arrives followed by its `launch.steps`. The indices broadcast."""
    row = batch.to(tl.int64) * x[1] + head.to(tl.int64) * x[3] + token.to(tl.int64) * x[2]
    return x[0] + row + channel.to(tl.int64) * x[4]
