"""How `decode_attention.py` runs on each chip. Shared memory and registers decide: none of this was tuned by timing."""

from __future__ import annotations

from tileway.kernels_triton.common.launch import Schedule

LOW, TALL = 16, 64  # rows of a unit
MARGIN = 16  # floats after a row of a partial result: its lse, then what keeps the next row aligned


def has_tall_units(major: int, dim: int) -> bool:
    """Past 128 channels, only Hopper both keeps the queries out of registers and has room for the sums."""
    return dim <= 128 or major == 9


def schedule(major: int, dim: int, rows: int, is_paged: bool, has_values: bool) -> Schedule:
    """`dim` is the width of the values, which take no room where they are part of the keys."""
    is_roomy = major in (9, 10)
    if dim <= 128:
        step, warps, ahead = 64, 4, 2
    elif dim == 256:
        step, warps, ahead = 32, 4 if rows == LOW else 8, 2
    elif rows == TALL:
        step, warps, ahead = 32, 8, 1 if has_values else 2
    else:
        step, warps, ahead = 64 if is_roomy and not has_values else 32, 8, 2 if is_roomy else 1
    return Schedule(step, warps, 1 + ahead * (2 if is_paged else 1))
