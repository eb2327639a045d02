"""The mean of each tile. A program owns up to `WIDTH` columns of one tile and head. Memory bandwidth bounds it."""

import triton
import triton.language as tl

from tileway.kernels_triton.rows import addresses
from tileway.kernels_triton.tiles import averaged, own_columns, part_tokens


@triton.jit(do_not_specialize=["heads", "tiles", "split"], do_not_specialize_on_alignment=["sizes"])
def tile_mean(x, mean, members, sizes, heads, tiles, split, DIM: tl.constexpr, WIDTH: tl.constexpr):
    batch, tile, head, columns = own_columns(tiles, heads, DIM, WIDTH)
    total = tl.zeros((1, WIDTH), tl.float32)
    for part in range(tile << split, (tile + 1) << split):
        tokens = part_tokens(members, sizes, part, split)[1][:, None]
        rows = tl.load(addresses(x, batch, head, tokens, columns), mask=(tokens >= 0) & (columns < DIM), other=0.0)
        total += tl.sum(rows.to(tl.float32), 0, keep_dims=True)
    tl.store(addresses(mean, batch, head, tile, columns), averaged(total, sizes, tile, split), mask=columns < DIM)
