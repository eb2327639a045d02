"""The transpose of bit rows, which only the backward pass uses."""

import pytest
import torch

from tileway.ops.block_sparse import bits
from tileway.ops.vsa.cubin import masks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (32, 32), (31, 33), (1, 700), (257, 5), (624, 624), (1440, 97)])
@pytest.mark.parametrize(("batch", "heads"), [(1, 1), (2, 3)])
def test_transpose_matches_the_unpacked_mask(batch, heads, rows, columns):
    # Whole random words, so that the bits past the last column hold garbage.
    shape, generator = (batch, heads, rows, bits.words(columns)), torch.Generator().manual_seed(0)
    packed = torch.randint(-(2**31), 2**31, shape, generator=generator).int()
    mask = bits.unpack(packed, columns)

    transposed, counts = masks.transpose(packed.cuda(), columns)

    torch.testing.assert_close(transposed.cpu(), bits.pack(mask.mT), rtol=0, atol=0)
    torch.testing.assert_close(counts.cpu(), mask.sum(2, dtype=torch.int32), rtol=0, atol=0)
