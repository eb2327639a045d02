"""Each token's share of its tile mean's gradient.

A program owns up to `WIDTH` columns of one tile and head. Its writes bound the speed.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import addresses
from tileway.kernels_triton.common.tiles import PART, divide_by_size, is_out_of_range, own_columns


@triton.jit(do_not_specialize=["heads", "tiles", "volume"], do_not_specialize_on_alignment=["sizes"])
def tile_mean_backward(d_mean, dx, members, sizes, heads, tiles, volume, DIM: tl.constexpr, WIDTH: tl.constexpr):
    batch, tile, head, columns = own_columns(tiles, heads, DIM, WIDTH)
    row = tl.load(addresses(d_mean, batch, head, tile, columns), mask=columns < DIM, other=0.0)
    share = divide_by_size(row.to(tl.float32), sizes, tile, volume)

    # Tokens beyond the tile's size get zeros. If the size is out of range, every token gets the NaN.
    size = tl.load(sizes + tile)
    for first in range(0, volume, PART):
        slots = first + tl.arange(0, PART)
        tokens = tl.load(members + tile * volume + slots, mask=slots < volume, other=-1)[:, None]
        rows = tl.where((slots[:, None] < size) | is_out_of_range(size, volume), share, 0.0)
        tl.store(addresses(dx, batch, head, tokens, columns), rows, mask=(tokens >= 0) & (columns < DIM))
