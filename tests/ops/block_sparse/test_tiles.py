"""`TileLayout`, and the tables that the kernels read in its place."""

import math
from itertools import product

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from support.routes import DEVICE
from support.tensors import assert_same, noise
from tileway import TileLayout
from tileway.measure.families.vsa import oracle
from tileway.ops.block_sparse import masks, tables
from tileway.ops.block_sparse.slots import GROUP, QUARTER, slots
from tileway.ops.block_sparse.tiling import Tiling

BOXES = [box for box in product([2**power for power in range(9)], repeat=3) if math.prod(box) in (64, 128, 256)]

layouts = st.builds(
    TileLayout, st.tuples(*[st.integers(1, 19)] * 3), st.sampled_from(BOXES), st.lists(st.integers(0, 300), max_size=3)
)
tilings = layouts | st.builds(Tiling.blocks, st.integers(1, 700), st.sampled_from([64, 128, 256]))
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


def test_an_example_by_hand():
    layout = TileLayout((1, 2, 40), (1, 2, 32), prefix=(65, 2))
    tiled = layout.tile(torch.arange(1, 148)[None]).view(5, 64)
    assert (layout.num_tiles, layout.sizes("cpu").tolist()) == (5, [64, 1, 2, 64, 16])
    assert tiled[1:3, :3].tolist() == [[65, 0, 0], [66, 67, 0]]
    assert tiled[3].tolist() == [*range(68, 100), *range(108, 140)]
    assert tiled[4].tolist() == [*range(100, 108), *range(140, 148), *[0] * 48]


@seeded
@given(layouts)
def test_a_tile_holds_its_tokens_in_raster_order_then_zeros(layout):
    owners = oracle.tile_of_token(layout.grid, layout.box, layout.prefix)
    tokens = torch.arange(1, len(owners) + 1)[None]
    tiled, sizes = layout.tile(tokens), layout.sizes("cpu")
    assert_same(sizes, owners.bincount().int())
    is_real = (torch.arange(layout.volume) < sizes[:, None]).flatten()
    assert_same(tiled[0, is_real], owners.argsort(stable=True) + 1)
    assert not tiled[0, ~is_real].any()
    assert_same(layout.untile(tiled), tokens)
    assert_same(tables.members(layout, torch.device("cpu")).tokens.flatten().long(), tiled[0] - 1)


@pytest.mark.usefixtures("compiler")
def test_tile_and_untile_are_differentiable_and_compile():
    layout, x = TileLayout((2, 5, 3), prefix=7), noise(2, 37, 3, 4).requires_grad_()
    doubled = torch.compile(lambda x: layout.untile(2 * layout.tile(x)), fullgraph=True, backend="aot_eager")(x)
    assert_same((doubled, *torch.autograd.grad(doubled, x, x)), (2 * x, 2 * x))
    assert layout.sizes(DEVICE).device == DEVICE


def test_a_tensor_of_another_length_is_refused():
    layout = TileLayout((2, 5, 3))
    with pytest.raises(ValueError, match=r"\[batch, 30, \.\.\.\].*got shape \(1, 128\)"):
        layout.tile(torch.zeros(1, 128))
    with pytest.raises(ValueError, match=r"\[batch, 128, \.\.\.\].*got shape \(1, 30\)"):
        layout.untile(torch.zeros(1, 30))


@seeded
@given(tilings)
@example(TileLayout((21, 30, 52)))
def test_each_token_has_one_slot_in_a_quarter_of_its_own_tile(tiling):
    tokens, tiles, _ = slots(tiling)
    assert len(tokens) % 2 == 0
    assert_same(tokens[tokens >= 0].sort().values.long(), torch.arange(tiling.num_tokens))
    owners = tiling.positions() // tiling.volume
    assert_same(tiles.repeat_interleave(QUARTER, dim=1)[tokens >= 0].long(), owners[tokens[tokens >= 0]])
    assert_same(tiles >= 0, (tokens >= 0).view(-1, 4, QUARTER).any(-1))


@seeded
@given(tilings)
def test_a_piece_is_the_box_that_a_copy_from_its_corner_fetches(tiling):
    tokens, tiles, pieces = slots(tiling)
    video = torch.arange(sum(tiling.prefix), tiling.num_tokens).view(tiling.grid)
    assert sum(math.prod(piece.box) for piece in pieces.values()) == QUARTER * (tiles >= 0).sum()
    for slot, (tile, (t, h, w), box) in pieces.items():
        rows = math.prod(box)
        assert rows in (GROUP, QUARTER)
        assert (slot % rows, tiles.flatten()[slot // QUARTER]) == (0, tile)
        expected = torch.full(box, -1)
        if len(box) == 1:
            expected[-w:] = torch.arange(h, h + rows + w)
        else:
            inside = video[t : t + box[0], h : h + box[1], w : w + box[2]]
            expected[tuple(map(slice, inside.shape))] = inside
        assert tokens.flatten()[slot : slot + rows].tolist() == expected.flatten().tolist()


def test_edge_tiles_cost_what_they_hold():
    layout = TileLayout((21, 30, 52))  # padded to whole tiles, it is 22% longer
    assert slots(layout).tokens.numel() < 1.02 * layout.num_tokens


@pytest.mark.parametrize("tiles", [1, 31, 32, 33, 100])
def test_a_bit_row_has_tile_j_at_bit_j(tiles):
    mask = torch.rand(3, tiles) < 0.5
    packed = masks.pack(mask)
    assert [[bool(row[j // 32] >> j % 32 & 1) for j in range(tiles)] for row in packed.tolist()] == mask.tolist()
    assert_same(masks.unpack(packed, tiles), mask)
