"""The fp32 scores between tile means. A program owns one square of one head's matrix. Writing it bounds the speed."""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import load_rows
from tileway.kernels_triton.common.tiles import unravel

SIDE = tl.constexpr(64)


@triton.jit(do_not_specialize=["heads", "rows", "columns"])
def tile_scores(q_mean, k_mean, scores, scale, heads, rows, columns, DIM: tl.constexpr):
    matrix, row_block, column_block = unravel(tl.program_id(0), tl.cdiv(rows, SIDE), tl.cdiv(columns, SIDE))
    row = row_block * SIDE + tl.arange(0, SIDE)
    column = column_block * SIDE + tl.arange(0, SIDE)
    queries = load_rows(q_mean, matrix // heads, matrix % heads, tl.where(row < rows, row, -1), DIM)
    keys = load_rows(k_mean, matrix // heads, matrix % heads, tl.where(column < columns, column, -1), DIM)
    ptrs = scores + (matrix.to(tl.int64) * rows + row[:, None]) * columns + column[None, :]
    tl.store(ptrs, tl.dot(queries, tl.trans(keys)) * scale, mask=(row[:, None] < rows) & (column[None, :] < columns))
