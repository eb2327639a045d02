"""Each token's share of its tile mean's gradient. Programs own what they own in `tile_mean.py`."""

import triton
import triton.language as tl

from tileway.kernels_triton.rows import addresses
from tileway.kernels_triton.tiles import averaged, own_columns, part_tokens


@triton.jit(do_not_specialize=["heads", "tiles", "split"], do_not_specialize_on_alignment=["sizes"])
def tile_mean_backward(d_mean, dx, members, sizes, heads, tiles, split, DIM: tl.constexpr, WIDTH: tl.constexpr):
    batch, tile, head, columns = own_columns(tiles, heads, DIM, WIDTH)
    row = tl.load(addresses(d_mean, batch, head, tile, columns), mask=columns < DIM, other=0.0)
    share = averaged(row.to(tl.float32), sizes, tile, split)
    for part in range(tile << split, (tile + 1) << split):
        tokens, existing, _count = part_tokens(members, sizes, part, split)
        at = addresses(dx, batch, head, tokens[:, None], columns)
        tl.store(at, tl.where(existing[:, None] >= 0, share, 0.0), mask=(tokens[:, None] >= 0) & (columns < DIM))
