"""Every kind of length, mask and tiling, in 8 bits."""

import pytest
import torch

from support import attention, vsa
from support.int8 import assert_within, quantized
from support.routes import only
from support.tensors import assert_same, coins
from support.vsa import rows_holding

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("route"), only("cubin")]

HALF = torch.float16
DENSE = {
    "one query": lambda: attention.dense(1, 700, heads=(8, 8), dim=128),
    "one key": lambda: attention.dense(130, 1),
    "whole tiles": lambda: attention.dense(256, 512, dim=128),
    "few keys for many queries": lambda: attention.dense(3001, 77, dim=128, dtype=HALF),
    "many keys for few queries": lambda: attention.dense(33, 5003),
    "10 heads on 2": lambda: attention.masked(heads=(10, 2), dim=128),
    "28 heads on 4": lambda: attention.dense(heads=(28, 4)),
    "one key mask for all samples": lambda: attention.behind(coins(1, 150), attention.dense(batch=3)),
}
BLOCKS = {
    "sizes of 0, 1, 63 and 64": lambda: vsa.attention(coins(2, 2, 5, 4, chance=0.7), sizes=[0, 1, 63, 64], dim=128),
    "only empty blocks": lambda: vsa.attention(rows_holding([2, 1], 2), sizes=[0, 0]),
    "empty and unequal rows": lambda: vsa.attention(rows_holding([1, 7, 0, 9, 0], 9), dim=128),
    "an empty mask": lambda: vsa.attention(rows_holding([0, 0, 0], 4)),
    "blocks of 128": lambda: vsa.attention(coins(2, 1, 3, 4), sizes=[128, 64, 65, 1], block=128),
    "blocks of 256": lambda: vsa.attention(sizes=[256, 65, 0], block=256, dtype=HALF, dim=128),
    "a long row": lambda: vsa.attention(rows_holding([260, 3], 260), sizes=[64] * 259 + [20], batch=1),
}
VIDEOS = {
    "whole tiles": lambda: vsa.layer((4, 8, 12), dim=128, topk=3, gate=0.0),
    "a ragged grid": lambda: vsa.layer((5, 7, 9), topk=4, gate=0.0),
    "a prefix and a gate": lambda: vsa.layer((5, 7, 9), dim=128, prefix=(70, 3), topk=5),
    "a number as the gate": lambda: vsa.layer((5, 7, 9), dtype=HALF, prefix=17, gate=0.5),
    "no sparsity": lambda: vsa.layer((5, 7, 9), dim=128, sparsity=0),
    "tiles of 128": lambda: vsa.layer((5, 9, 11), tile=(2, 8, 8), prefix=130),
    "tiles of 256": lambda: vsa.layer((5, 9, 11), dim=128, tile=(4, 8, 8)),
    "a given mask with empty rows": lambda: vsa.layer((5, 7, 9), mask=rows_holding([1, 7, 0, 12] * 3, 12)),
}


@pytest.mark.operation("attention")
@pytest.mark.parametrize("case", DENSE)
def test_attention(case):
    assert_within(quantized(DENSE[case]()))


@pytest.mark.operation("block_sparse_attention")
@pytest.mark.parametrize("case", BLOCKS)
def test_block_sparse_attention(case):
    assert_within(quantized(BLOCKS[case]()))


@pytest.mark.operation("vsa")
@pytest.mark.parametrize("case", VIDEOS)
def test_vsa(case):
    sample = VIDEOS[case]()
    assert_within(quantized(sample))
    assert_same(sample(return_mask=True, precision="int8")[1], sample(return_mask=True)[1])
