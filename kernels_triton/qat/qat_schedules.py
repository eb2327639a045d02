"""How the QAT kernels are launched on each chip. `major` is the first number of its compute capability."""

from __future__ import annotations

from typing import NamedTuple

TENSOR_MEMORY = (10, 11)  # on these chips a thread holds a run of one row of a product, not pairs of columns
ROOMY = (9, *TENSOR_MEMORY)  # these have 227 KiB of shared memory a block, and others may have as little as 99


class Tile(NamedTuple):
    """The shape of one step's scores, and how the main loop runs."""

    queries: int
    keys: int
    warps: int
    stages: int


def forward(major: int, dim: int, kv_tile: int) -> Tile:
    if major in ROOMY:
        return Tile(128, kv_tile, 8, 2 if kv_tile == 128 else 3) if dim <= 128 else Tile(64, kv_tile, 4, 2)
    if kv_tile == 128:  # beside mma.sync's operands, 128 queries spill kilobytes a thread
        return Tile(64, kv_tile, 8, 1)
    return Tile(128, kv_tile, 8, 2) if dim <= 128 else Tile(64, kv_tile, 4, 1)


def dq(major: int, dim: int, wide: bool) -> Tile:
    keys = 128 if wide else 64
    if major in ROOMY:  # without tensor memory, a second four warps would only repeat the scores
        return Tile(64, keys, 8 if major in TENSOR_MEMORY and not wide else 4, 2)
    return Tile(64, keys, 4, 1 if wide else 2) if dim <= 128 else Tile(64, 32, 4, 1)


def dkdv(major: int, dim: int, wide: bool) -> Tile:
    keys = 128 if wide else 64
    warps = 8 if wide or dim > 128 else 4
    if major in TENSOR_MEMORY:
        return Tile(64, keys, 8, 3 if dim <= 128 else 1)
    if major in ROOMY:
        return Tile(64, keys, warps, 2)
    # Two accumulators and mma.sync's operands leave neither registers nor shared memory for 64 queries at once.
    return Tile(32, keys, warps, 2) if dim <= 128 else Tile(16, keys, warps, 1)


def lanes(major: int, kv_tile: int) -> int:
    """Returns the number of threads among which the forward deals out neighbouring groups of keys."""
    return 1 if major in TENSOR_MEMORY else min(4, kv_tile // 16)


def key_axis(major: int) -> int:
    """Returns the axis of the scores along which `backward.qat_dkdv` lays the keys."""
    return 1 if major in TENSOR_MEMORY else 0
