"""The activation of k or v with no convolution, or its backward.

A program owns `TOKENS` rows of one head. Memory bandwidth bounds it.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import load_rows, store_rows
from tileway.kernels_triton.vdn.vdn_features_parts import activated, activated_backward
from tileway.kernels_triton.vdn.vdn_rows import own_rows


@triton.jit(do_not_specialize=["heads", "length"])
def vdn_features_bare(x, d_features, out, heads, length, DIM: tl.constexpr, TOKENS: tl.constexpr, L2NORM: tl.constexpr):
    """`out` takes the features if `d_features` is None, and otherwise the gradient of x."""
    batch, head, tokens = own_rows(length, heads, TOKENS)
    y = load_rows(x, batch, head, tokens, DIM).to(tl.float32)
    if d_features is None:
        rows = activated(y, L2NORM)
    else:
        rows = activated_backward(load_rows(d_features, batch, head, tokens, DIM).to(tl.float32), y, L2NORM)
    store_rows(out, batch, head, tokens, rows)
