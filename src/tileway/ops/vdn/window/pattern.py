"""Window attention as block-sparse attention, which lets it run on the kernels of `vsa`.

The sequence is cut into runs whose tokens all see the same keys, and no tile spans two runs. So the mask is exact for
frames of any size, and the kernels never look at a single token's position.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tileway.ops.block_sparse import bits
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.vdn.bounds import Window
from tileway.ops.vsa.interface import Pattern
from tileway.runtime.constants import on_device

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


@lru_cache(maxsize=256)
def tiling_of(video: Video) -> Tiling:
    runs = ((end - start) * video.per_frame for start, end in pairwise(video.cuts()))
    return Tiling((0, 0, 0), BOX, (video.prefix, *runs))


def pattern(video: Video, device: torch.device) -> Pattern:
    rows, counts = (table.to(device)[None, None] for table in on_device(device, _rows, video))
    return Pattern(tiling_of(video), tiling_of(video), rows, counts=counts)


def _rows(video: Video) -> tuple[Tensor, Tensor]:
    """Each tile's bit row, and how many tiles it selects."""
    firsts, window = video.cuts()[:-1], Window(video.chunk, video.radius)
    first = torch.tensor(firsts, device="cpu")
    lo, hi = torch.tensor([window.bounds(frame) for frame in firsts], device="cpu").T[..., None]
    sees, is_anchor = (lo <= first) & (first <= hi), (first == 0) | (first == video.frames - 1)
    if video.anchors in ("both", "columns"):
        sees |= is_anchor
    if video.anchors in ("both", "rows"):
        sees |= is_anchor[:, None]
    tiles = torch.tensor([-(-length // TILE) for length in tiling_of(video).prefix], device="cpu")
    sees = torch.nn.functional.pad(sees, (1, 0, 1, 0), value=True).repeat_interleave(tiles, dim=1)
    return bits.pack(sees).repeat_interleave(tiles, dim=0), sees.sum(1, dtype=torch.int32).repeat_interleave(tiles)
