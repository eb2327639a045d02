"""Window attention as block-sparse attention, which lets it run on the engine.

The sequence is cut into runs whose tokens all see the same keys, and no tile spans two runs. So the mask is exact for
frames of any size, and the kernels never look at a single token's position.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from tileway.ops.block_sparse import masks
from tileway.ops.block_sparse.interface import Mask
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.vdn.bounds import Window
from tileway.runtime.tables import on_device

TILE = 256  # the largest, which has the smallest mask. A short tile costs only what it holds.
BOX = (1, 1, TILE)


class Video(NamedTuple):
    """All that decides which keys a query sees."""

    prefix: int
    frames: int
    per_frame: int
    chunk: int
    radius: int
    anchors: str

    def cuts(self) -> list[int]:
        """Each run's first frame, and then the end."""
        anchored = () if self.anchors == "none" else (1, self.frames - 1)
        return sorted({*range(0, self.frames, self.chunk), *anchored, self.frames})


def tiling_of(video: Video) -> Tiling:
    runs = ((end - start) * video.per_frame for start, end in pairwise(video.cuts()))
    return Tiling((0, 0, 0), BOX, (video.prefix, *runs))


def mask_of(video: Video, device: torch.device) -> Mask:
    return on_device(device, _mask, video)


def _mask(video: Video) -> Mask:
    """A run sees a few ranges of tiles, so its row is worked out as one Python integer, in no more than its size."""
    firsts, window = video.cuts()[:-1], Window(video.chunk, video.radius)
    prefix_tiles, *run_tiles = (-(-length // TILE) for length in tiling_of(video).prefix)
    starts = list(accumulate(run_tiles, initial=prefix_tiles))  # each run's first tile, and then the end
    tiles, row_bytes = starts[-1], 4 * masks.words(starts[-1])

    def runs(first: int, end: int) -> int:
        return (1 << starts[end]) - (1 << starts[first])

    everything, always = (1 << tiles) - 1, (1 << prefix_tiles) - 1
    if video.anchors in ("both", "columns"):
        always |= runs(0, 1) | runs(len(firsts) - 1, len(firsts))
    rows, counts = bytearray(everything.to_bytes(row_bytes, "little") * prefix_tiles), [tiles] * prefix_tiles
    for frame, repeats in zip(firsts, run_tiles, strict=True):
        lo, hi = window.bounds(frame)
        sees_all = video.anchors in ("both", "rows") and frame in (0, video.frames - 1)
        row = everything if sees_all else always | runs(bisect_left(firsts, lo), bisect_right(firsts, hi))
        rows += row.to_bytes(row_bytes, "little") * repeats
        counts += [row.bit_count()] * repeats
    bits = torch.frombuffer(rows, dtype=torch.int32).view(1, 1, tiles, -1)
    return Mask(bits, counts=torch.tensor([[counts]], dtype=torch.int32, device="cpu"))
