"""The addressing that QAT's attention kernels share, all of which walk a whole sequence in order.

Their q, k and v are contiguous `[batch, heads, seq, dim]` tensors: with a stride that is compiled in, addresses take
fewer of the registers that these kernels are short of.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.tiles import unravel

LENGTHS = ["heads", "q_tokens", "k_tokens", "causal"]  # Triton must not specialise on these arguments


@triton.jit
def own_block(index, heads, length, SIZE: tl.constexpr):
    """The batch, head and first token of a block. One head ends before the next begins, so its rows stay in L2."""
    batch, head, block = unravel(index, heads, tl.cdiv(length, SIZE))
    return batch, head, block * SIZE


@triton.jit
def head_of(x, batch, head, heads, length, DIM: tl.constexpr):
    """Returns one head's rows, as `load_tile` takes them."""
    return x + (batch * heads + head).to(tl.int64) * length * DIM, length


@triton.jit
def load_tile(x, first, offsets, DIM: tl.constexpr, WIDTH: tl.constexpr, MASKED: tl.constexpr = True):
    """Loads `WIDTH` columns of the rows `first + offsets`. With `MASKED`, rows past the end read as zeros."""
    base, length = x
    ptrs = base + tl.arange(0, WIDTH)[None, :] + (first + offsets).to(tl.int64)[:, None] * DIM
    if MASKED:
        rows = tl.load(ptrs, mask=offsets[:, None] < length - first, other=0.0)
    else:
        rows = tl.load(ptrs)
    return rows


@triton.jit
def mark_padding(tokens, length):
    """Replaces the tokens past the end with -1, as `common/rows.py` takes them."""
    return tl.where(tokens < length, tokens, -1)


@triton.jit
def key_limit(queries, k_tokens, causal):
    """Returns how many keys each query sees."""
    return tl.where(causal != 0, tl.minimum(queries + 1, k_tokens), k_tokens)
