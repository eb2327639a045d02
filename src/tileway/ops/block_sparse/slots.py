"""How the kernels see a tiling: as groups of 64 slots, with little padding.

A tile is cut into boxes that TMA can fetch from raster order: *wholes* of 64 tokens, and *quarters* of at most 16
at the edges. A group is one whole, or up to four quarters of different tiles. On a kernel's stationary side,
a group is the 64 rows of one matmul, and each warp's 16 rows follow their own tile's mask row. On the side that it
streams, any four selected quarters make one step. So edge tiles cost what they hold, not what they could hold.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from tileway.ops.block_sparse.tiling import Tiling

GROUP = 64
QUARTER = 16
Shape = tuple[int, ...]


class Piece(NamedTuple):
    """One box of one tile. Rows of the box that lie outside the video or the run are padding."""

    tile: int
    corner: Shape  # (t, h, w); for a run, (0, its first token, minus its padding rows, which come first)
    box: Shape  # (t, h, w) extents; for a run, (rows,)


class Slots(NamedTuple):
    """Groups are ordered longest first. Most kernels take them in pairs, so their number is even."""

    tokens: Tensor  # int32 [groups, 64]: each slot's token, or -1
    tiles: Tensor  # int32 [groups, 4]: each quarter's tile, or -1
    pieces: dict[int, Piece]  # by first slot


def slots(tiling: Tiling) -> Slots:
    pieces: dict[int, Piece] = {}
    groups = _groups(tiling)
    for index, group in enumerate(groups):
        pieces.update(zip(range(index * GROUP, (index + 1) * GROUP, QUARTER), group, strict=False))
    tokens = torch.full((len(groups) * GROUP,), -1, dtype=torch.int32, device="cpu")
    tiles = tokens.clone()
    by_box = defaultdict(list)
    for slot, piece in pieces.items():
        by_box[piece.box].append((slot, piece.tile, *piece.corner))
    for box, records in by_box.items():
        slot, tile, *corner = torch.tensor(records, device="cpu").T[..., None]
        rows = torch.arange(math.prod(box), device="cpu")
        tokens[slot + rows], tiles[slot + rows] = _tokens(tiling, box, corner, rows).int(), tile.int()
    return Slots(tokens.view(-1, GROUP), tiles[::QUARTER].reshape(-1, 4).contiguous(), pieces)


def _tokens(tiling: Tiling, box: Shape, corner: list[Tensor], rows: Tensor) -> Tensor:
    t, h, w = corner
    if len(box) == 1:
        return torch.where(w + rows >= 0, h + w + rows, -1)
    t, h, w = t + rows // (box[1] * box[2]), h + rows // box[2] % box[1], w + rows % box[2]
    frames, height, width = tiling.grid
    return torch.where((t < frames) & (h < height) & (w < width), sum(tiling.prefix) + (t * height + h) * width + w, -1)


def _groups(tiling: Tiling) -> list[list[Piece]]:
    """A group's work is the union of its tiles' selections, so a tile's quarters stay together."""
    complete: list[list[Piece]] = []
    partial: list[list[Piece]] = []
    spare: dict[int, list[Piece]] = {1: [], 2: []}
    for pieces in (*_prefix_tiles(tiling), *_video_tiles(tiling)):
        wholes = [[piece] for piece in pieces if math.prod(piece.box) == GROUP]
        quarters = [piece for piece in pieces if math.prod(piece.box) == QUARTER]
        is_complete = len(wholes) * GROUP == tiling.volume and pieces[0].tile >= tiling.num_prefix_tiles
        (complete if is_complete else partial).extend(wholes)
        for four in _fours(quarters):
            if len(four) in spare:
                spare[len(four)] += four
            else:
                partial.append(four)
    partial += _fours(spare[2] + spare[1])
    # Prefix tiles see every key, so they take longest.
    always = tiling.num_prefix_tiles
    partial.sort(key=lambda group: (min(piece.tile for piece in group) >= always, -len({p.tile for p in group})))
    complete.sort(key=lambda group: _cube_order(group[0].corner, tiling.box))
    # The halves of a large tile share all their loads, provided that they fall into one pair.
    groups = partial + [[]] * (len(partial) % 2 if tiling.volume > GROUP else 0) + complete
    return groups + [[]] * (len(groups) % 2)


def _cube_order(corner: Shape, box: Shape) -> Shape:
    """Sorts tiles by cubes of 4×4×4, and then of 2×2×2.

    Neighbours choose much the same keys, and in a long video L2 holds those of only about ten tiles. So on smooth
    inputs the forward is faster in this order than in raster order.
    """
    place = [at // side for at, side in zip(corner, box, strict=True)]
    return tuple(at // cube for cube in (4, 2, 1) for at in place)


def _fours(quarters: list[Piece]) -> list[list[Piece]]:
    return [quarters[start : start + 4] for start in range(0, len(quarters), 4)]


def _prefix_tiles(tiling: Tiling) -> Iterator[list[Piece]]:
    tile = end = 0
    for length in tiling.prefix:
        end += length
        for start in range(end - length, end, tiling.volume):
            stop = min(start + tiling.volume, end)
            tail = stop - (stop - start) % GROUP
            wholes = [Piece(tile, (0, at, 0), (GROUP,)) for at in range(start, tail, GROUP)]
            corners = [(0, at, min(stop - at - QUARTER, 0)) for at in range(tail, stop, QUARTER)]
            yield wholes + [Piece(tile, corner, (QUARTER,)) for corner in corners]
            tile += 1


def _video_tiles(tiling: Tiling) -> Iterator[list[Piece]]:
    whole = _best_box(tiling.box, tiling.box, GROUP)
    for tile, origin in enumerate(_corners((0, 0, 0), tiling.grid, tiling.box), tiling.num_prefix_tiles):
        pieces = []
        for corner in _corners(origin, _clipped(origin, tiling.box, tiling.grid), whole):
            extent = _clipped(corner, whole, tiling.grid)
            box = whole if extent == whole else _best_box(extent, whole, QUARTER)
            pieces += [Piece(tile, at, box) for at in _corners(corner, extent, box)]
        yield pieces


@lru_cache(maxsize=256)
def _best_box(extent: Shape, within: Shape, volume: int) -> Shape:
    """The box of `volume` that divides `within` and covers `extent` in the fewest copies; of those, the most cubic."""
    sides = ([side for side in range(1, length + 1) if length % side == 0] for length in within)
    boxes = [box for box in product(*sides) if math.prod(box) == volume]
    return min(boxes, key=lambda box: (len(list(_corners((0, 0, 0), extent, box))), max(box)))


def _corners(origin: Shape, extent: Shape, box: Shape) -> Iterator[Shape]:
    return product(*(range(at, at + length, step) for at, length, step in zip(origin, extent, box, strict=True)))


def _clipped(corner: Shape, box: Shape, grid: Shape) -> Shape:
    return tuple(min(step, length - at) for at, step, length in zip(corner, box, grid, strict=True))
