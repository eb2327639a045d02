"""The mean of each tile. A program owns up to `WIDTH` columns of one tile and head. Memory bandwidth bounds it."""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import addresses
from tileway.kernels_triton.common.tiles import PART, divide_by_size, own_columns


@triton.jit(do_not_specialize=["heads", "tiles", "volume"], do_not_specialize_on_alignment=["sizes"])
def tile_mean(x, mean, members, sizes, heads, tiles, volume, DIM: tl.constexpr, WIDTH: tl.constexpr):
    batch, tile, head, columns = own_columns(tiles, heads, DIM, WIDTH)
    acc = tl.zeros((1, WIDTH), tl.float32)
    size = tl.minimum(tl.maximum(tl.load(sizes + tile), 0), volume)
    for first in range(0, size, PART):
        slots = first + tl.arange(0, PART)
        tokens = tl.load(members + tile * volume + slots, mask=slots < size, other=-1)[:, None]
        rows = tl.load(addresses(x, batch, head, tokens, columns), mask=(tokens >= 0) & (columns < DIM), other=0.0)
        acc += tl.sum(rows.to(tl.float32), 0, keep_dims=True)
    ptrs = addresses(mean, batch, head, tile, columns)
    tl.store(ptrs, divide_by_size(acc, sizes, tile, volume), mask=columns < DIM)
