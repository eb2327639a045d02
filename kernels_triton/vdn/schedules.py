"""How the kernels of VDN's linear branch are tiled. `major` is the first number of the chip's compute capability."""

from __future__ import annotations

from typing import NamedTuple


class Patch(NamedTuple):
    """What a program of the convolutions owns, and how it runs."""

    columns: int
    frames: int  # the longest run; a program also reads two frames on either side of its own
    registers: int  # the most for a thread: 168 fit three programs of four warps into an SM, and 255 two
    stages: int = 3


FEATURES = Patch(columns=4, frames=64, registers=168)
ACTIVATION_BACKWARD = Patch(columns=6, frames=64, registers=255)
CONV_BACKWARD = Patch(columns=3, frames=64, registers=255)
ACTIVATION_ELEMENTS = 2048  # how many elements a program owns where there is no convolution


class SolveTile(NamedTuple):
    slab: int  # how many rows or columns of a matrix a program takes at once
    step: int  # how many tokens or channels an iteration of its loop takes
    warps: int
    stages: int


class SolveTiles(NamedTuple):
    statistics: SolveTile
    inverse: SolveTile
    inverse_backward: SolveTile
    statistics_backward: SolveTile


def solve_tiles(major: int, dim: int) -> SolveTiles:
    if dim > 128:
        return SolveTiles(
            statistics=SolveTile(32, 32, 4, 2),
            inverse=SolveTile(16, 16, 8, 1),
            inverse_backward=SolveTile(32, 16, 8, 1),
            statistics_backward=SolveTile(16, 32, 4, 1),
        )
    if dim == 128 and major == 9:
        return SolveTiles(
            statistics=SolveTile(64, 64, 4, 4),
            inverse=SolveTile(64, 64, 4, 2),
            inverse_backward=SolveTile(128, 64, 8, 3),
            statistics_backward=SolveTile(128, 128, 8, 2),
        )
    return SolveTiles(  # these fit 99 KiB of shared memory
        statistics=SolveTile(64, 32, 4, 3),
        inverse=SolveTile(64, 32, 4, 2),
        inverse_backward=SolveTile(64, 32, 4, 2),
        statistics_backward=SolveTile(32, 32, 4, 2),
    )


class RecallTile(NamedTuple):
    rows: int  # how many tokens, or rows of a state, a program takes at a time
    width: int  # how many key channels it takes at a time
    warps: int
    stages: int


class RecallTiles(NamedTuple):
    scan: RecallTile
    readout: RecallTile
    readout_backward: RecallTile
    dq: RecallTile
    scan_gradients: RecallTile


STATES_BACKWARD_WIDTH = 32  # how many key channels a program of `vdn_states_backward` owns
READOUT_SPAN = 1024  # the most tokens that a program of `vdn_readout` owns


def recall_tiles(major: int, dim: int) -> RecallTiles:
    # With 64 channels, `vdn_scan_gradients` fills or overflows Blackwell's tensor memory.
    narrow = RecallTile(16, min(dim, 32), 4, 3)
    if dim < 128:
        tile = RecallTile(64, dim, 4, 3)
        return RecallTiles(RecallTile(16, dim, 4, 3), tile, tile, tile, narrow)
    if dim > 128:
        return RecallTiles(*(RecallTile(rows, 32, 8, 1) for rows in (16, 32, 32, 32, 16)))
    if major in (9, 10):  # these chips have 227 KiB of shared memory
        return RecallTiles(
            scan=RecallTile(32, 128, 8, 3),
            readout=RecallTile(64, 128, 4, 3),
            readout_backward=RecallTile(64, 128, 8, 3),
            dq=RecallTile(64, 64, 4, 3),
            scan_gradients=RecallTile(16, 64, 4, 4) if major == 9 else narrow,
        )
    return RecallTiles(
        scan=RecallTile(16, 128, 8, 2),
        readout=RecallTile(32, 128, 8, 3),
        readout_backward=RecallTile(32, 128, 8, 2),
        dq=RecallTile(32, 64, 4, 3),
        scan_gradients=RecallTile(16, 64, 4, 3),
    )
