"""The transpose of bit rows, and the order of the groups."""

import pytest
import torch

from tileway.ops.block_sparse import mask_kernels, masks, tables
from tileway.ops.block_sparse.tiling import Tiling

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize]


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (32, 32), (31, 33), (1, 700), (257, 5), (624, 624), (1440, 97)])
@pytest.mark.parametrize(("batch", "heads"), [(1, 1), (2, 3)])
def test_transpose_matches_the_unpacked_mask(batch, heads, rows, columns):
    # Whole random words, so that the bits past the last column hold garbage.
    shape, generator = (batch, heads, rows, masks.words(columns)), torch.Generator().manual_seed(0)
    packed = torch.randint(-(2**31), 2**31, shape, generator=generator).int()
    mask = masks.unpack(packed, columns)

    transposed, counts = mask_kernels.prepare_transpose(packed.cuda(), columns)(packed.cuda())

    torch.testing.assert_close(transposed.cpu(), masks.pack(mask.mT), rtol=0, atol=0)
    torch.testing.assert_close(counts.cpu(), mask.sum(2, dtype=torch.int32), rtol=0, atol=0)


@pytest.mark.parametrize("grid", [(1, 1, 1), (5, 7, 9), (21, 30, 52)], ids=str)
@pytest.mark.parametrize("box", [(4, 4, 4), (4, 8, 8)], ids=str)
def test_the_groups_are_sorted_by_what_their_tiles_select(grid, box):
    tiling = Tiling(grid, box, (70,))
    tiles = tables.schedule(tiling, torch.device("cuda", 0)).tiles
    counts = torch.randint(9, (3, tiling.num_tiles), dtype=torch.int32)

    order = mask_kernels.prepare_order(3, tiling.num_tiles, tiles)(counts.cuda())

    for row, got in zip(counts.tolist(), order.tolist(), strict=True):
        lengths = [sum(row[tile] for tile in set(group) - {-1}) for group in tiles.tolist()]
        assert got == sorted(range(len(tiles)), key=lambda group: -lengths[group])
