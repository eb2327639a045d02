"""Reading and writing rows of a `[batch, seq, heads, dim]` tensor, which arrives as `launch.strided` packs it.

Rows are named by a vector of tokens, in which -1 is padding.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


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
def load_rows(x, batch, head, tokens, DIM: tl.constexpr, PADDED: tl.constexpr = True):
    """Padding reads as zeros."""
    at = addresses(x, batch, head, tokens[:, None], tl.arange(0, DIM)[None, :])
    if PADDED:
        rows = tl.load(at, mask=tokens[:, None] >= 0, other=0.0)
    else:
        rows = tl.load(at)
    return rows


@triton.jit
def load_row(x, batch, head, token, DIM: tl.constexpr):
    """One row in fp32, as `[1, DIM]`."""
    return tl.load(addresses(x, batch, head, token, tl.arange(0, DIM)[None, :])).to(tl.float32)


@triton.jit
def store_rows(x, batch, head, tokens, rows):
    at = addresses(x, batch, head, tokens[:, None], tl.arange(0, rows.shape[1])[None, :])
    tl.store(at, rows, mask=tokens[:, None] >= 0)


@triton.jit
def cells(x, batch, token, head, channel):
    """Addresses in a tensor of any layout, which arrives followed by its `launch.steps`. The indices broadcast."""
    row = batch.to(tl.int64) * x[1] + head.to(tl.int64) * x[3] + token.to(tl.int64) * x[2]
    return x[0] + row + channel.to(tl.int64) * x[4]
