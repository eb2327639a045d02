"""Checks the public function's arguments, and returns them as its torch operator takes them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tileway.ops import library, validate
from tileway.ops.block_sparse.tiling import checked_tiling, checked_video
from tileway.ops.vdn.bounds import ANCHORS, checked_window
from tileway.ops.vdn.window.pattern import BOX, Video


def window_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    grid: Any,
    prefix: Any = (),
    chunk: Any = 5,
    radius: Any = 1,
    anchors: Any = "both",
    scale: Any = None,
) -> tuple[tuple[Tensor, Tensor, Tensor], Video, float]:
    tiling, window = checked_tiling(grid, BOX, prefix), checked_window(chunk, radius)
    qkv, (frames, height, width) = checked_video(q, k, v, tiling), tiling.grid
    (chunk, radius, _), anchors = window.within(frames), validate.choice("anchors", anchors, ANCHORS)
    return qkv, Video(sum(tiling.prefix), frames, height * width, chunk, radius, anchors), validate.scale(scale, qkv[0])


@library.without_autocast
def operator(q: Tensor, k: Tensor, v: Tensor, video: Video) -> None:
    """An exported or traced graph calls the operator with whatever it is given, and a kernel trusts the shapes."""
    q, k, _ = validate.qkv(q, k, v)
    tokens = video.prefix + video.frames * video.per_frame
    validate.shape("q", q, (q.shape[0], tokens, *q.shape[2:]), "the tokens of the prefix and the grid")
    validate.shape("k", k, q.shape, "q's shape")
