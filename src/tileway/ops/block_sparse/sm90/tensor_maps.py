"""The tensor maps through which TMA fetches the pieces of a streamed tensor."""

from __future__ import annotations

import math
from functools import lru_cache

from torch import Tensor

from tileway.ops.block_sparse.slots import Shape
from tileway.ops.block_sparse.tiling import Tiling
from tileway.runtime import tensor_map

MAX_BOXES = 10  # A video has one whole and a quarter for each of its seven kinds of edge, and a run one of each.
_ADDRESSES = 64  # The maps of so many addresses are kept. Torch's allocator hands out the same few again and again.


class TensorMaps:
    """One map for each shape of box, for any tensor that is laid out like `x`.

    A map has only five axes, so batch and head share the last: a sample moves it by `batch`, and a head by `head`.
    """

    def __init__(self, x: Tensor, tiling: Tiling, boxes: tuple[Shape, ...]) -> None:
        (batches, tokens, heads, dim), device = x.shape, x.device.index
        batch, token, head = (x.stride(axis) if x.shape[axis] > 1 else 0 for axis in range(3))
        unit = math.gcd(batch, head) or dim
        self.batch, self.head = batch // unit, head // unit
        last = (batches - 1) * self.batch + (heads - 1) * self.head + 1
        frames, height, width = tiling.grid

        def layout(box: Shape) -> tensor_map.Layout:
            if len(box) == 1:  # The rows of a run overlap with the axis of first tokens, so a negative row is padding.
                return tensor_map.Layout(0, dim, (*box, tokens, 1, last), (token, token, token, unit), (*box, 1, 1, 1))
            strides = token, token * width, token * width * height, unit
            start = token * sum(tiling.prefix)
            return tensor_map.Layout(start, dim, (width, height, frames, last), strides, (*box[::-1], 1))

        layouts = [layout(box) for box in boxes]

        @lru_cache(maxsize=_ADDRESSES)
        def at(address: int) -> bytes:
            return tensor_map.encode(device, address, layouts).ljust(MAX_BOXES * tensor_map.SIZE, b"\0")

        self.at = at
