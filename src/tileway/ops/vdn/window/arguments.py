"""Checks the public function's arguments, and returns them as its torch operator takes them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tileway.ops import checks
from tileway.ops.vdn.bounds import ANCHORS, checked_window
from tileway.ops.vdn.window.pattern import BOX, Video
from tileway.ops.vsa import arguments
from tileway.ops.vsa.layout import checked_tiling


def window_attention(
    q: Any, k: Any, v: Any, *, grid: Any, prefix: Any = (), chunk: Any = 5, radius: Any = 1, anchors: Any = "both",
    scale: Any = None,
) -> tuple[tuple[Tensor, Tensor, Tensor], Video, float]:  # fmt: skip
    tiling, window = checked_tiling(grid, BOX, prefix), checked_window(chunk, radius)
    qkv, (frames, height, width) = arguments.video(q, k, v, tiling), tiling.grid
    reach = min(window.chunk, frames), min(window.radius, frames)  # more changes nothing, and may not fit in 64 bits
    video = Video(sum(tiling.prefix), frames, height * width, *reach, checks.choice("anchors", anchors, ANCHORS))
    return qkv, video, checks.scale(scale, qkv[0])
