"""What only a large 16-bit forward does on Hopper: three groups to a work tile, matched, staggered and paced."""

from functools import partial

import pytest
import torch

from support import attention, sparsity, vsa
from support.routes import DEVICE, IS_HOPPER, on, schedule_as_large
from support.tensors import assert_same, coins
from tileway.ops.block_sparse import masks, tables
from tileway.ops.block_sparse.interface import Mask
from tileway.ops.block_sparse.schedule import Stationary
from tileway.ops.block_sparse.sm90 import schedule, trios
from tileway.ops.block_sparse.tiling import Tiling

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not IS_HOPPER, reason="only Hopper has these kernels")]
on_cubin = pytest.mark.parametrize("route", [on("cubin")], indirect=True)


def blocks(rows, columns, chance=0.4, **options):
    return vsa.attention(coins(2, 2, rows, columns, chance=chance), **options)


def ragged(columns):
    return blocks(5, columns, sizes=torch.randint(0, 80, (columns,)).clamp(max=64).tolist())


def uneven(*chances, dim):
    """A consumer with few steps passes through whole batches of the others'."""
    return vsa.attention(torch.cat([coins(1, 2, 1, 600, chance=chance) for chance in chances], 2), dim=dim)


# A window holds 1024 pieces, the round robin 32 steps, a batch 24, and a block of the matching 192 groups.
SAMPLES = {
    **{f"{rows} rows": partial(blocks, rows, 9) for rows in (1, 2, 3, 4, 5, 7, 191, 193, 400)},
    **{f"{columns} columns": partial(blocks, 4, columns) for columns in (1, 31, 33, 64, 1023, 1024, 1025, 2100)},
    **{f"{steps} steps": partial(blocks, 3, steps, chance=1, dim=128) for steps in (8, 23, 24, 25, 32, 33, 40, 48, 49)},
    **{f"uneven {dim}": partial(uneven, 1, 0.01, 0, 0.03, 0.5, 0.002, 0, 0, 1, dim=dim) for dim in (64, 128)},
    "negative scale": partial(blocks, 7, 40, dim=128, scale=-0.1),
    "full windows": partial(blocks, 3, 1100, chance=1, dim=128),
    "empty windows": partial(blocks, 7, 3000, chance=0.0005),
    **{f"fp16 {dim}": partial(blocks, 7, 40, dim=dim, dtype=torch.float16) for dim in (64, 128)},
    "ragged": partial(ragged, 37),
    "ragged windows": partial(ragged, 700),
    "video": partial(vsa.layer, (13, 30, 26), dim=128, sparsity=0.8),
    "video with a prefix": partial(vsa.layer, (9, 14, 19), prefix=77, sparsity=0.7),
    "dense": partial(attention.dense, 1000, 3001),
    "key mask": partial(attention.masked, 333, 2500, dim=128),
    "key mask, several work tiles a block": partial(attention.masked, 20_000, 300, dim=128),
}


@pytest.fixture(autouse=True)
def _as_large(monkeypatch):
    schedule_as_large(monkeypatch)


@on_cubin
@pytest.mark.parametrize("name", SAMPLES)
def test_the_result_is_accurate_and_repeatable(name, route):
    sample = SAMPLES[name]()
    sample.assert_accurate()
    assert_same(sample(), sample())


@on_cubin
def test_groups_that_are_spread_over_launches_of_which_the_last_has_one(route, monkeypatch):
    monkeypatch.setattr(schedule, "SELECTED_BYTES", 1000)
    monkeypatch.setattr(schedule, "SELECTED_SHARE", 0)
    blocks(46, 20).assert_accurate()


@on_cubin
@pytest.mark.parametrize("tokens", [700, 9000])
def test_summaries_may_come_anywhere_in_the_sweep(tokens, route):
    sparsity.assert_right(attention.sparse(tokens, make=attention.masked, stale=100, prefix=40, batch=1))


def greedy_order(mask, tiles, kept):
    rows = torch.cat([mask, torch.zeros_like(mask[:1])])[tiles[:, 0]].float()  # Tile -1 selects nothing.
    overlaps, order = rows @ rows.T, list(range(kept))
    for first in range(kept, len(rows), 192):
        free = list(range(first, min(first + 192, len(rows))))
        while free:
            trio = order[len(order) // 3 * 3 :]
            order.append(free.pop(overlaps[trio][:, free].sum(0).argmax()))
    return order


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("grid", "columns"), [((4, 4, 4), 1), ((8, 8, 20), 33), ((21, 30, 52), 624), ((9, 8, 99), 257)]
)
def test_matching_is_greedy_and_leaves_groups_of_several_tiles_first(grid, columns):
    tiling = Tiling(grid, (4, 4, 4), ())
    table, mask = tables.schedule(tiling, DEVICE), coins(1, 2, tiling.num_tiles, columns, chance=0.2).cpu()

    order = trios.prepare_match(Stationary(tiling, 2, (1, 2)), columns, DEVICE)(Mask(masks.pack(mask).to(DEVICE)))

    kept = table.mixed + -table.mixed % 3
    assert order.tolist() == [greedy_order(head, table.tiles.cpu(), kept) for head in mask[0]]
