"""What the kernels share that walk a whole sequence in order.

Their q, k and v are contiguous `[batch, heads, seq, dim]` tensors: with a stride that is compiled in, addresses take
fewer of the registers that these kernels are short of.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.tiles import unravel

LENGTHS = ["heads", "q_tokens", "k_tokens", "causal"]  # run-time values that Triton must not compile in


@triton.jit
def own_block(index, heads, length, SIZE: tl.constexpr):
    """The batch, head and first token of a block. One head ends before the next begins, so its rows stay in L2."""
    batch, head, block = unravel(index, heads, tl.cdiv(length, SIZE))
    return batch, head, block * SIZE


@triton.jit
def head_of(x, batch, head, heads, length, DIM: tl.constexpr):
    """One head's rows, as `load_tile` takes them."""
    return x + (batch * heads + head).to(tl.int64) * length * DIM, length


@triton.jit
def load_tile(x, first, slots, DIM: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr = True):
    """`WIDTH` columns of the rows `first + slots`. Padding reads as zeros."""
    base, length = x
    at = base + tl.arange(0, WIDTH)[None, :] + (first + slots).to(tl.int64)[:, None] * DIM
    if PADDED:
        rows = tl.load(at, mask=slots[:, None] < length - first, other=0.0)
    else:
        rows = tl.load(at)
    return rows


@triton.jit
def existing(tokens, length):
    """`tokens` as `rows.py` takes them."""
    return tl.where(tokens < length, tokens, -1)


@triton.jit
def key_limit(queries, k_tokens, causal):
    """How many keys each query sees."""
    return tl.where(causal != 0, tl.minimum(queries + 1, k_tokens), k_tokens)
