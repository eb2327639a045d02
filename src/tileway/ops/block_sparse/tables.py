"""A tiling's index tables on a device. They are built once on the host and shared by the fast routes."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tileway.ops.block_sparse.slots import GROUP, QUARTER, Piece, Shape, slots
from tileway.ops.block_sparse.tiling import Tiling
from tileway.runtime.tables import on_device


class Members(NamedTuple):
    tokens: Tensor  # int32 [tiles, volume]: each tile's tokens, then -1
    counts: Tensor  # int32 [tiles]


class Schedule(NamedTuple):
    """The tiling as the cubins see it: as groups on the stationary side, and as pieces on the streamed side."""

    tokens: Tensor  # as in `Slots`
    tiles: Tensor
    pieces: Tensor  # int32 [pieces, 8], as `Piece` in schedule.cuh: wholes, then quarters
    piece_tiles: Tensor  # int32 [pieces]
    mixed: int  # No group from this one on has more than one tile.
    wholes: int
    boxes: tuple[Shape, ...]  # The pieces' distinct shapes, which they name by index.


def members(tiling: Tiling, device: torch.device) -> Members:
    return on_device(device, _members, tiling)


def schedule(tiling: Tiling, device: torch.device, *, has_sizes: bool = False) -> Schedule:
    """With `has_sizes`, each whole is listed again as four quarters, and the kernel picks what each size needs."""
    return on_device(device, _schedule, (tiling, has_sizes))


def _members(tiling: Tiling) -> Members:
    numbered = torch.arange(1, tiling.num_tokens + 1, dtype=torch.int32, device="cpu")
    return Members(tiling.tile(numbered[None]).view(-1, tiling.volume) - 1, tiling.sizes("cpu"))


def _schedule(key: tuple[Tiling, bool]) -> Schedule:
    tiling, has_sizes = key
    tokens, tiles, by_slot = slots(tiling)
    pieces = list(by_slot.items())
    if has_sizes:
        pieces += [
            (slot + row, Piece(tile, (0, start + row, 0), (QUARTER,)))
            for slot, (tile, (_, start, _), _) in pieces
            for row in range(0, GROUP, QUARTER)
        ]
    pieces.sort(key=lambda entry: (-math.prod(entry[1].box), entry[1].tile))
    boxes = tuple(dict.fromkeys(piece.box for _, piece in pieces))
    fields = [(w, h, t, boxes.index(box), tile, h % tiling.volume, slot) for slot, (tile, (t, h, w), box) in pieces]
    records, row = torch.tensor(fields, device="cpu"), torch.arange(QUARTER, device="cpu")
    is_token = tokens.flatten()[records[:, -1:] + row] >= 0
    records = torch.cat([records, (is_token << row).sum(1, keepdim=True)], 1).int()
    wholes = sum(math.prod(piece.box) == GROUP for _, piece in pieces)
    is_mixed = ((tiles != tiles[:, :1]) & (tiles >= 0)).any(1)
    mixed = max(is_mixed.nonzero().flatten().tolist(), default=-1) + 1
    return Schedule(tokens, tiles, records, records[:, 4], mixed, wholes, boxes)
