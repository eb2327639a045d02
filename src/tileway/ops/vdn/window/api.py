"""The public function of window attention."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from tileway.ops.validate import under_autocast
from tileway.ops.vdn.window import ops


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Sequence[int],
    prefix: Sequence[int] | int = (),
    chunk: int = 5,
    radius: int = 1,
    anchors: str = "both",
    scale: float | None = None,
) -> Tensor:
    """Softmax attention in which a video token sees the frames of its `window_bounds`.

    Args:
        q: Queries, `[batch, seq, heads, dim]` with any strides: the prefix, then the video in raster order.
        k: Keys, of q's shape.
        v: Values, of q's shape.
        grid: The video's `(frames, height, width)` in tokens.
        prefix: Lengths of the segments before the video. Their tokens see all and are seen by all.
        chunk: So many frames share a window. With 0, each has its own.
        radius: A window reaches so many chunks to each side.
        anchors: With "columns" all see the first and the last frame, with "rows" those two see all; or "both",
            or "none".
        scale: The factor on the scores; `dim ** -0.5` by default.
    """
    out: Tensor = ops.call_attention(*under_autocast(q, k, v), grid, prefix, chunk, radius, anchors, scale)[0]
    return out
