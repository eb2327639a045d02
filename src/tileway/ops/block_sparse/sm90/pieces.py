"""The streamed side of an attention kernel: its table of pieces, and the tensor maps that fetch them."""

from __future__ import annotations

import ctypes
import math
from ctypes import c_int
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from tileway.ops.block_sparse.slots import GROUP, QUARTER, Piece, Shape, slots
from tileway.ops.block_sparse.tiling import Tiling
from tileway.runtime import tensor_map
from tileway.runtime.constants import on_device

MAX_BOXES = 10  # of a video, one whole and a quarter for each of its seven kinds of edge; of a run, one of each


class Streams(ctypes.Structure):
    """Mirrors `Streams` in sparse_schedule.cuh."""

    _fields_ = (
        ("maps", ctypes.c_ubyte * tensor_map.SIZE * MAX_BOXES * 2),
        ("batch", c_int * 2),
        ("head", c_int * 2),
        ("alignment", c_int * 12),
    )


class Table(NamedTuple):
    records: Tensor  # int32 [pieces, 8], as `Piece` in sparse_schedule.cuh: wholes, then quarters
    tiles: Tensor  # int32 [pieces]
    wholes: int


def table(tiling: Tiling, device: torch.device, *, has_sizes: bool) -> Table:
    """With `has_sizes`, each whole is listed again as four quarters, and the kernel picks what each size needs."""
    records, tiles = on_device(device, _tables, (tiling, has_sizes))
    return Table(records, tiles, _outline(tiling, has_sizes).wholes)


def streams(first: Tensor, second: Tensor, tiling: Tiling, *, has_sizes: bool) -> Streams:
    """Maps of two readable tensors, for the boxes that `table` names."""
    result = Streams()
    for index, x in enumerate((first, second)):
        maps, result.batch[index], result.head[index] = _maps(
            x.device.index, x.data_ptr(), x.shape, x.stride(), tiling, has_sizes
        )
        ctypes.memmove(result.maps[index], maps, len(maps))
    return result


class _Outline(NamedTuple):
    boxes: tuple[Shape, ...]
    wholes: int


@lru_cache(maxsize=256)
def _outline(tiling: Tiling, has_sizes: bool) -> _Outline:
    boxes = [piece.box for _, piece in _pieces(tiling, has_sizes)]
    return _Outline(tuple(dict.fromkeys(boxes)), sum(math.prod(box) == GROUP for box in boxes))


def _pieces(tiling: Tiling, has_sizes: bool) -> list[tuple[int, Piece]]:
    pieces = list(slots(tiling).pieces.items())
    if has_sizes:
        pieces += [
            (slot + row, Piece(tile, (0, start + row, 0), (QUARTER,)))
            for slot, (tile, (_, start, _), _) in pieces
            for row in range(0, GROUP, QUARTER)
        ]
    return sorted(pieces, key=lambda entry: (-math.prod(entry[1].box), entry[1].tile))


def _tables(key: tuple[Tiling, bool]) -> tuple[Tensor, Tensor]:
    tiling, _ = key
    boxes = _outline(*key).boxes
    rows = [
        (w, h, t, boxes.index(box), tile, h % tiling.volume, slot) for slot, (tile, (t, h, w), box) in _pieces(*key)
    ]
    records = torch.tensor(rows, device="cpu")
    row = torch.arange(QUARTER, device="cpu")
    exists = slots(tiling).tokens.flatten()[records[:, -1:] + row] >= 0
    records = torch.cat([records, (exists << row).sum(1, keepdim=True)], 1).int()
    return records, records[:, 4]


@lru_cache(maxsize=512)
def _maps(
    device: int, base: int, shape: Shape, strides: Shape, tiling: Tiling, has_sizes: bool
) -> tuple[bytes, int, int]:
    """The encoded maps, and how far a sample and a head move their last coordinate. A map has only five axes."""
    batches, tokens, heads, dim = shape
    batch, token, head = (stride if length > 1 else 0 for length, stride in zip(shape[:3], strides, strict=False))
    unit = math.gcd(batch, head) or dim
    batch, head = batch // unit, head // unit
    last = (batches - 1) * batch + (heads - 1) * head + 1
    (frames, height, width), video = tiling.grid, base + 2 * token * sum(tiling.prefix)
    maps = []
    for box in _outline(tiling, has_sizes).boxes:
        if len(box) == 1:  # rows overlap with the axis of first tokens, so that a negative row is padding
            steps = token, token, token, unit
            maps.append(tensor_map.encode(device, base, dim, (*box, tokens, 1, last), steps, (*box, 1, 1, 1)))
        else:
            steps = token, token * width, token * width * height, unit
            maps.append(tensor_map.encode(device, video, dim, (width, height, frames, last), steps, (*box[::-1], 1)))
    return b"".join(maps), batch, head
