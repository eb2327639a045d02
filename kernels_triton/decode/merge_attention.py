"""Merges attention results over disjoint sets of keys.

A program owns `ROWS` rows and `WIDTH` columns of the output. Memory bandwidth bounds it.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import element_addresses
from tileway.kernels_triton.common.scalars import ADDRESS, load_floats
from tileway.kernels_triton.common.softmax import merge_parts, sink_factor
from tileway.kernels_triton.common.tiles import unravel

ROWS = tl.constexpr(8)
WIDTH = tl.constexpr(128)
RUN_TIME = ["lse_part", "lse_batch", "lse_token", "lse_head", "sinks", "sinks_form", "parts", "rows", "tokens", "heads"]


@triton.jit(do_not_specialize=RUN_TIME, do_not_specialize_on_alignment=["lses"])
def merge_attention(
    outs,  # the first part, followed by its strides
    out_part,  # the stride between parts
    lses,  # the next four arguments are its strides
    lse_part,
    lse_batch,
    lse_token,
    lse_head,
    sinks: ADDRESS,
    sinks_form,
    out,
    lse,
    parts,
    rows,  # batch · tokens · heads
    tokens,
    heads,
    dim,
):
    strips = tl.cdiv(dim, WIDTH)
    strip = tl.program_id(0) % strips
    row = (tl.program_id(0) // strips).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = strip * WIDTH + tl.arange(0, WIDTH)[None, :]
    batch, token, head = unravel(row, tokens, heads)
    mask = (row < rows)[:, None] & (column < dim)

    first_out = element_addresses(outs, batch[:, None], token[:, None], head[:, None], column)
    first_lse = lses + batch * lse_batch + token * lse_token + head * lse_head
    result, row_lse = merge_parts(first_out, out_part, first_lse, lse_part, parts, mask, row < rows, UNROLL=2)
    result *= sink_factor(row_lse, load_floats(sinks, sinks_form, head, float("-inf")))[:, None]

    tl.store(out + row[:, None] * dim + column, result, mask=mask)
    tl.store(lse + row, row_lse, mask=(row < rows) & (strip == 0))
