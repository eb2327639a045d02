"""Tile masks as bit rows, the form in which every route reads and saves them.

Key tile j of a row is bit `j % 32` of its int32 word `j // 32`. Bits past the last tile mean nothing. A row costs
the same whatever it selects, and the kernels intersect two rows with no search.
"""

from __future__ import annotations

import torch
from torch import Tensor

WORD = 32


def words(tiles: int) -> int:
    return (tiles + WORD - 1) // WORD


def pack(mask: Tensor) -> Tensor:
    """Bool `[…, tiles]` to int32 `[…, words]`."""
    *rows, tiles = mask.shape
    flags = mask.new_zeros(*rows, words(tiles) * WORD, dtype=torch.uint8)
    flags[..., :tiles] = mask
    flags = torch.unflatten(flags, -1, (words(tiles) * 4, 8))
    flags <<= torch.arange(8, dtype=torch.uint8, device=mask.device)
    return flags.sum(-1, dtype=torch.uint8).flatten().view(torch.int32).view(*rows, words(tiles))


def unpack(bits: Tensor, tiles: int) -> Tensor:
    """The inverse of `pack`."""
    tile = torch.arange(tiles, device=bits.device)
    octets = bits.view(torch.uint8).index_select(-1, tile // 8)
    return octets & (1 << tile % 8).to(torch.uint8) != 0
