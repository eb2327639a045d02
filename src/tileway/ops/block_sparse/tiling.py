"""Which tile each token belongs to."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tileway.ops import validate

VOLUMES = (64, 128, 256)
Device = torch.device | str | int | None


@dataclass(frozen=True)
class Tiling:
    """Prefix segments cut into runs, then a video in raster order cut into boxes. Either part may be empty."""

    grid: tuple[int, ...]
    box: tuple[int, ...]
    prefix: tuple[int, ...]

    @staticmethod
    def blocks(tokens: int, block: int) -> Tiling:
        """A sequence that is already in tile order."""
        return Tiling((0, 0, 0), (1, 1, block), (tokens,))

    @property
    def volume(self) -> int:
        return self.box[0] * self.box[1] * self.box[2]

    @property
    def num_tokens(self) -> int:
        return sum(self.prefix) + self.grid[0] * self.grid[1] * self.grid[2]

    @property
    def num_prefix_tiles(self) -> int:
        return sum([_cuts(length, self.volume) for length in self.prefix])  # dynamo needs the list

    @property
    def num_video_tiles(self) -> int:
        (t, h, w), (box_t, box_h, box_w) = self.grid, self.box
        return _cuts(t, box_t) * _cuts(h, box_h) * _cuts(w, box_w)

    @property
    def num_tiles(self) -> int:
        return self.num_prefix_tiles + self.num_video_tiles

    def sizes(self, device: Device = None) -> Tensor:
        """How many tokens each tile holds: int32 `[num_tiles]`."""
        t, h, w = (_extents(length, step, device) for length, step in zip(self.grid, self.box, strict=True))
        video = (t[:, None, None] * h[:, None] * w).flatten()
        return torch.cat([*(_extents(length, self.volume, device) for length in self.prefix), video]).int()

    def positions(self, device: Device = None) -> Tensor:
        """Where each token lies in the tiled sequence: int64 `[num_tokens]`."""
        runs, start = [], 0
        for length in self.prefix:
            runs.append(torch.arange(start, start + length, device=device))
            start += _cuts(length, self.volume) * self.volume
        tile = rank = torch.zeros((), dtype=torch.int64, device=device)
        for length, step in zip(self.grid, self.box, strict=True):
            at = torch.arange(length, device=device)
            tile = tile[..., None] * _cuts(length, step) + at // step
            rank = rank[..., None] * _extents(length, step, device)[at // step] + at % step
        return torch.cat([*runs, (start + tile * self.volume + rank).flatten()])

    def tile(self, x: Tensor) -> Tensor:
        """`[B, num_tokens, …]` to `[B, num_tiles · volume, …]`: each tile's tokens in raster order, then zeros."""
        _check_length(x, self.num_tokens)
        tiled = x.new_zeros(x.shape[0], self.num_tiles * self.volume, *x.shape[2:])
        return tiled.index_copy_(1, self.positions(x.device), x)

    def untile(self, x: Tensor) -> Tensor:
        """The inverse of `tile`."""
        _check_length(x, self.num_tiles * self.volume)
        return x.index_select(1, self.positions(x.device))


class TileLayout(Tiling):
    """The tiles of `prefix` segments followed by a `grid = (T, H, W)` video in raster order.

    Each segment is cut into runs of a tile's volume, and these tiles come first. Video tiles follow, ordered by t,
    then h, then w. Tiles at the far edges are smaller.
    """

    def __init__(self, grid: Sequence[int], tile: Sequence[int] = (4, 4, 4), prefix: Sequence[int] | int = ()) -> None:
        tiling = checked_tiling(grid, tile, prefix)
        super().__init__(tiling.grid, tiling.box, tiling.prefix)

    def __repr__(self) -> str:
        return f"TileLayout(grid={self.grid}, tile={self.box}, prefix={self.prefix})"


def checked_tiling(grid: object, tile: object, prefix: object) -> Tiling:
    tiling = Tiling(
        validate.integers("grid", grid, least=1, length=3),
        validate.integers("tile", tile, least=1, length=3),
        validate.integers("prefix", prefix if isinstance(prefix, (tuple, list)) else (prefix,), least=0),
    )
    if tiling.volume not in VOLUMES:
        raise ValueError(f"tile must have a volume of 64, 128 or 256, got {tiling.box} with volume {tiling.volume}")
    return tiling


def checked_video(q: Any, k: Any, v: Any, tiling: Tiling) -> tuple[Tensor, Tensor, Tensor]:
    """The operands of self-attention over a prefix and a video."""
    qkv = validate.qkv(q, k, v)
    validate.shape("k", k, q.shape, "q's shape")
    if q.shape[1] != tiling.num_tokens:
        raise ValueError(
            f"q must hold {tiling.num_tokens} tokens for grid {tiling.grid} and prefix {tiling.prefix}, "
            f"got shape {tuple(q.shape)} as [batch, seq, heads, dim]"
        )
    return qkv


def _cuts(length: int, step: int) -> int:
    return (length + step - 1) // step


def _extents(length: int, step: int, device: Device) -> Tensor:
    return (length - torch.arange(0, length, step, device=device)).clamp(max=step)


def _check_length(x: Tensor, tokens: int) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"x must be a tensor, got {type(x).__name__}")
    if x.dim() < 2 or x.shape[1] != tokens:
        raise ValueError(f"x must be [batch, {tokens}, ...] for this layout, got shape {tuple(x.shape)}")
