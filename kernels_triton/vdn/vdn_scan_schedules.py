"""How VDN's scans and readouts are tiled. The constants are for a head size of 128, and 227 KiB of shared memory."""

from __future__ import annotations

from typing import NamedTuple


class Tile(NamedTuple):
    rows: int  # tokens a step, or rows of a state
    width: int  # key channels taken at a time
    warps: int
    stages: int


class Tiles(NamedTuple):
    scan: Tile
    readout: Tile
    readout_backward: Tile
    dq: Tile
    gradients: Tile


SCAN = Tile(32, 128, 8, 3)
READOUT = Tile(64, 128, 4, 3)
READOUT_BACKWARD = Tile(64, 128, 8, 3)
DQ = Tile(64, 64, 4, 3)
GRADIENTS = Tile(16, 64, 4, 4)
STRIP = 32  # key channels that a program of `vdn_states_backward` owns
PIECE = 1024  # the most tokens that a program of `vdn_readout` owns


def tiles(major: int, dim: int) -> Tiles:
    narrow = Tile(16, min(dim, 32), 4, 3)  # with 64 channels, the gradients fill or overflow Blackwell's tensor memory
    if dim < 128:
        return Tiles(Tile(16, dim, 4, 3), Tile(64, dim, 4, 3), Tile(64, dim, 4, 3), Tile(64, dim, 4, 3), narrow)
    if dim > 128:
        return Tiles(*(Tile(rows, 32, 8, 1) for rows in (16, 32, 32, 32, 16)))
    if major in (9, 10):
        return Tiles(SCAN, READOUT, READOUT_BACKWARD, DQ, GRADIENTS if major == 9 else narrow)
    return Tiles(Tile(16, 128, 8, 2), Tile(32, 128, 8, 3), Tile(32, 128, 8, 2), Tile(32, 64, 4, 3), Tile(16, 64, 4, 3))
