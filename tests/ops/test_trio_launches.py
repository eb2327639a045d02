"""Which of Hopper's two 16-bit forwards a call launches, and when it matches, staggers and paces, on a fake driver."""

import pytest
import torch

import tileway
from support.fake_driver import fake_gpu, fields_of

TRIO = "sm90/block_sparse/trio_forward"


def launches(rows, columns, heads, *, block=64, is_masked=True, **options):
    """Every head reads the same memory, which keeps the tensors small."""
    q, kv = (torch.empty(1, block * count, 1, 128, dtype=torch.bfloat16) for count in (rows, columns))
    q, kv = (x.expand(-1, -1, heads, -1) for x in (q, kv))
    mask = torch.ones(1, 1, rows, columns, dtype=torch.bool)
    with fake_gpu() as driver:
        if is_masked:
            tileway.block_sparse_attention(q, kv, kv, mask, block=block, **options)
        else:
            tileway.attention(q, kv, kv, **options)
    return {launch.kernel.removesuffix("_bf16_128"): launch for launch in driver.launches}


@pytest.mark.parametrize(
    ("call", "kernel"),
    [
        ({"rows": 164, "heads": 8}, "sparse_forward"),
        ({"rows": 166, "heads": 8}, "trio_forward"),
        ({"rows": 266, "heads": 8, "is_masked": False}, "trio_forward"),
        ({"rows": 266, "heads": 8, "block": 128}, "sparse_forward"),
        ({"rows": 266, "heads": 8, "precision": "int8"}, "int8_forward"),
    ],
    ids=str,
)
def test_only_a_large_16_bit_launch_on_tiles_of_64_takes_trios(call, kernel):
    assert list(launches(columns=4, **call))[-1] == kernel


def test_a_heads_last_work_tile_may_be_short():
    launch = launches(266, 4, 8)["trio_forward"]
    assert (launch.blocks, launch.threads) == (132, 512)
    assert fields_of(launch, TRIO)["schedule.work_tiles"] == 8 * 89


@pytest.mark.parametrize(
    ("columns", "is_masked", "is_matched"), [(900, True, False), (1000, True, True), (1000, False, False)]
)
def test_only_a_large_mask_is_matched(columns, is_masked, is_matched):
    launched = launches(266, columns, 8, is_masked=is_masked)
    order = fields_of(launched["trio_forward"], TRIO)["schedule.order"]
    assert ("sparse_match" in launched) == bool(order) == is_matched
    if is_matched:
        assert fields_of(launched["sparse_match"], "sm90/block_sparse/match")["order"] == order
        assert fields_of(launched["sparse_select"], "sm90/block_sparse/select")["schedule.order"] == order


@pytest.mark.parametrize(
    ("call", "is_staggered"),
    [
        ({"columns": 801, "heads": 24}, True),
        ({"columns": 800, "heads": 24}, False),
        ({"columns": 801, "heads": 23}, False),
        ({"columns": 801, "heads": 24, "is_masked": False}, False),
    ],
    ids=str,
)
def test_only_a_long_masked_launch_whose_keys_overflow_l2_is_staggered(call, is_staggered):
    assert fields_of(launches(264, **call)["trio_forward"], TRIO)["schedule.is_staggered"] == is_staggered


@pytest.mark.parametrize(("columns", "heads", "is_paced"), [(2401, 24, True), (2400, 24, False), (2401, 23, False)])
def test_only_a_staggered_launch_whose_keys_overflow_l2_three_times_is_paced(columns, heads, is_paced):
    assert fields_of(launches(264, columns, heads)["trio_forward"], TRIO)["schedule.is_paced"] == is_paced
