"""TMA descriptors for 16-bit tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_uint32, c_uint64, c_void_p

from tileway.runtime import driver

SIZE = 128
CHANNELS = 64  # of a box: one row of the 128-byte swizzle

_UINT16, _NO_INTERLEAVE, _SWIZZLE_128B, _PROMOTE_128B, _FILL_ZERO = 1, 0, 3, 2, 0


def encode(device: int, base: int, dim: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> bytes:
    """A map of rows of `dim` channels, laid out along further axes with these sizes and strides (in elements).

    A copy fetches `CHANNELS` channels of a `box` of rows. Rows outside `sizes` arrive as zeros.
    """
    rank = len(sizes) + 1
    space = ctypes.create_string_buffer(2 * SIZE)
    aligned = ctypes.addressof(space) // SIZE * SIZE + SIZE
    with driver.on_device(device):
        driver.call(
            "cuTensorMapEncodeTiled",
            c_void_p(aligned),
            _UINT16,
            rank,
            c_void_p(base),
            (c_uint64 * rank)(dim, *sizes),
            (c_uint64 * rank)(*(2 * stride for stride in strides)),
            (c_uint32 * rank)(CHANNELS, *box),
            (c_uint32 * rank)(*[1] * rank),
            _NO_INTERLEAVE,
            _SWIZZLE_128B,
            _PROMOTE_128B,
            _FILL_ZERO,
        )
    return ctypes.string_at(aligned, SIZE)
