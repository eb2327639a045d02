"""The gradients of `gate · coarse`. A program owns one tile of one head. Memory bandwidth bounds it."""

import triton
import triton.language as tl

from tileway.kernels_triton.common.rows import addresses, load_row, load_rows, store_rows
from tileway.kernels_triton.common.tiles import own_columns, part_tokens


@triton.jit(do_not_specialize=["heads", "tiles", "split"])
def gate_backward(
    d_out, gate, gate_number, coarse, d_coarse, d_gate, members, sizes, heads, tiles, split, DIM: tl.constexpr
):
    batch, tile, head, columns = own_columns(tiles, heads, DIM, DIM)
    acc = tl.zeros((1, DIM), tl.float32)
    for part in range(tile << split, (tile + 1) << split):
        tokens = part_tokens(members, sizes, part, split)[0]
        d_rows = load_rows(d_out, batch, head, tokens, DIM).to(tl.float32)

        # The coarse row's gradient sums `d_out · gate` over the tile.
        if gate is not None:
            acc += tl.sum(d_rows * load_rows(gate, batch, head, tokens, DIM).to(tl.float32), 0, keep_dims=True)
        else:
            acc += tl.sum(d_rows, 0, keep_dims=True) * gate_number

        # The gate's gradient is `d_out · coarse`.
        if d_gate is not None:
            store_rows(d_gate, batch, head, tokens, d_rows * load_row(coarse, batch, head, tile, DIM))
    tl.store(addresses(d_coarse, batch, head, tile, columns), acc)
