"""The indices with which a caller tiles and pads a video."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tileway.ops import validate
from tileway.ops.block_sparse.tiling import VOLUMES, Tiling

Extents = tuple[int, int, int]

VSA_TILE_SIZE = (4, 4, 4)


def _canonicalize_device(device: torch.device | str) -> torch.device:
    """With its index, so that a cache does not answer for the GPU that was current before."""
    named = torch.device(device)
    return torch.device("cuda", torch.cuda.current_device()) if named == torch.device("cuda") else named


def _cached(make: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """An index that was made in inference mode could not serve a later training step."""
    return lru_cache(maxsize=16)(torch.inference_mode(False)(make))


@_cached
def get_tile_partition_indices(dit_seq_shape: Extents, tile_size: Extents, device: torch.device) -> Tensor:
    """The tokens' places in raster order, listed tile by tile."""
    return Tiling(dit_seq_shape, tile_size, ()).positions(device).argsort()


@_cached
def get_reverse_tile_partition_indices(dit_seq_shape: Extents, tile_size: Extents, device: torch.device) -> Tensor:
    """The inverse of `get_tile_partition_indices`."""
    return get_tile_partition_indices(dit_seq_shape, tile_size, device).argsort()


@_cached
def construct_variable_block_sizes(
    dit_seq_shape: Extents, num_tiles: Extents, device: torch.device, tile_size: Extents = VSA_TILE_SIZE
) -> Tensor:
    """How many tokens each tile holds, as int32."""
    if tuple(num_tiles) != (needed := _num_tiles(dit_seq_shape, tile_size)):
        raise ValueError(f"num_tiles must be {needed} for {dit_seq_shape} in tiles of {tile_size}, got {num_tiles}")
    return Tiling(dit_seq_shape, tile_size, ()).sizes(device)


def get_non_pad_index(variable_block_sizes: Tensor, max_block_size: int) -> Tensor:
    """The places in the padded sequence that hold a token."""
    ranks = torch.arange(max_block_size, device=variable_block_sizes.device)
    return (ranks < variable_block_sizes[:, None]).flatten().nonzero().flatten()


def build_vsa_metadata(
    dit_seq_shape: Extents, tile_size: Extents = VSA_TILE_SIZE, device: torch.device | str = "cuda"
) -> dict[str, Any]:
    """All of the above for a video of `(frames, height, width)` tokens."""
    grid = validate.integers("dit_seq_shape", tuple(dit_seq_shape), least=1, length=3)
    tile = validate.integers("tile_size", tuple(tile_size), least=1, length=3)
    volume = Tiling(grid, tile, ()).volume
    if volume not in VOLUMES:
        raise ValueError(f"Unsupported VSA tile volume {volume}: tile_size {tile} must hold 64, 128 or 256 tokens")
    device, num_tiles = _canonicalize_device(device), _num_tiles(grid, tile)
    sizes = construct_variable_block_sizes(grid, num_tiles, device, tile)
    return {
        "tile_partition_indices": get_tile_partition_indices(grid, tile, device),
        "reverse_tile_partition_indices": get_reverse_tile_partition_indices(grid, tile, device),
        "variable_block_sizes": sizes,
        "non_pad_index": get_non_pad_index(sizes, volume),
        "num_tiles": num_tiles,
        "max_block_size": volume,
    }


def _num_tiles(grid: tuple[int, ...], tile: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(-(-length // step) for length, step in zip(grid, tile, strict=True))
