"""How `decode_attention.py` runs on each chip. Shared memory and registers decide: none of this was tuned by timing."""

from __future__ import annotations

from tileway.kernels_triton.common.launch import Schedule

LOW, TALL = 16, 64  # the two heights of a unit, in rows
MARGIN = 16  # each row of a partial result is followed by this many floats: its lse, then padding that aligns the next


def has_tall_units(major: int, dim: int) -> bool:
    """Past 128 channels, only Hopper both keeps the queries out of registers and has room for the accumulator."""
    return dim <= 128 or major == 9


def schedule(
    major: int, dim: int, rows: int, is_paged: bool, has_values: bool, is_transposed: bool = False
) -> Schedule:
    """`dim` is the padded width of the values, which take no room where they are part of the keys."""
    has_227_kib = major in (9, 10)
    if dim <= 128:
        step, warps, steps_ahead = 64, 4, 2
    elif dim == 256:
        step, warps, steps_ahead = 32, (4 if rows == LOW else 8), 2
    elif rows == TALL:
        step, warps, steps_ahead = 32, 8, (1 if has_values else 2)
    elif has_227_kib:
        step, warps, steps_ahead = (32 if has_values else 64), 8, 2
    else:
        step, warps, steps_ahead = 32, 8, 1
    # Transposed values pass through shared memory once more, to be masked. In 99 KiB that takes the room of a step.
    if is_transposed and not has_227_kib and (dim == 512 or (dim, rows) == (128, TALL)):
        steps_ahead -= 1
    return Schedule(step, warps, stages=1 + steps_ahead * (2 if is_paged else 1))
