"""Joins results over disjoint sets of keys. A program owns `ROWS` rows and `WIDTH` columns, and is bound by memory."""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import cells
from tileway.kernels_triton.common.scalars import ADDRESS, numbers
from tileway.kernels_triton.common.softmax_parts import merged, sink_share
from tileway.kernels_triton.common.tiles import unravel

ROWS, WIDTH = tl.constexpr(8), tl.constexpr(128)
RUN_TIME = ["lse_part", "lse_batch", "lse_token", "lse_head", "sinks", "sinks_form", "parts", "rows", "tokens", "heads"]


@triton.jit(do_not_specialize=RUN_TIME, do_not_specialize_on_alignment=["lses"])
def merge_attention(
    outs, out_part, lses, lse_part, lse_batch, lse_token, lse_head, sinks: ADDRESS, sinks_form, out, lse,
    parts, rows, tokens, heads, dim,
):  # fmt: skip
    strips = tl.cdiv(dim, WIDTH)
    strip = tl.program_id(0) % strips
    row = (tl.program_id(0) // strips).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = strip * WIDTH + tl.arange(0, WIDTH)[None, :]
    batch, token, head = unravel(row, tokens, heads)
    is_cell = (row < rows)[:, None] & (column < dim)
    first_out = cells(outs, batch[:, None], token[:, None], head[:, None], column)
    first_lse = lses + batch * lse_batch + token * lse_token + head * lse_head
    result, joint = merged(first_out, out_part, first_lse, lse_part, parts, is_cell, row < rows, 2)
    result *= sink_share(joint, numbers(sinks, sinks_form, head, float("-inf")))[:, None]
    tl.store(out + row[:, None] * dim + column, result, mask=is_cell)
    tl.store(lse + row, joint, mask=(row < rows) & (strip == 0))
