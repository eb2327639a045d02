"""TMA descriptors for 16-bit tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from ctypes import c_uint32, c_uint64, c_void_p

from tileway.runtime import driver

SIZE = 128
CHANNELS = 64  # of a box: one row of the 128-byte swizzle

_UINT16, _NO_INTERLEAVE, _SWIZZLE_128B, _PROMOTE_128B, _FILL_ZERO = 1, 0, 3, 2, 0


class Layout:
    """Rows of `dim` channels from element `start` on, along further axes with these sizes and strides (in elements).

    A copy fetches `CHANNELS` channels of a `box` of rows. Rows outside `sizes` arrive as zeros.
    """

    def __init__(self, start: int, dim: int, sizes: Sequence[int], strides: Sequence[int], box: Sequence[int]) -> None:
        self.offset, self.rank = 2 * start, len(sizes) + 1
        self.arrays = (
            (c_uint64 * self.rank)(dim, *sizes),
            (c_uint64 * self.rank)(*(2 * stride for stride in strides)),
            (c_uint32 * self.rank)(CHANNELS, *box),
            (c_uint32 * self.rank)(*[1] * self.rank),
        )


def encode(device: int, address: int, layouts: Sequence[Layout]) -> bytes:
    """The maps of a tensor at this address, one after another."""
    space = ctypes.create_string_buffer((len(layouts) + 1) * SIZE)
    first = ctypes.addressof(space) // SIZE * SIZE + SIZE
    options = _NO_INTERLEAVE, _SWIZZLE_128B, _PROMOTE_128B, _FILL_ZERO
    with driver.on_device(device):
        for index, layout in enumerate(layouts):
            target, base = c_void_p(first + index * SIZE), c_void_p(address + layout.offset)
            driver.call("cuTensorMapEncodeTiled", target, _UINT16, layout.rank, base, *layout.arrays, *options)
    return ctypes.string_at(first, len(layouts) * SIZE)
