"""The oracle: window attention through a dense token mask, sharing no code with the routes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tileway.measure.families.vsa.oracle import attention


def sees(
    query: Tensor,
    key: Tensor,
    *,
    grid: Sequence[int],
    prefix: int | Sequence[int] = (),
    chunk: int = 5,
    radius: int = 1,
    anchors: str = "both",
) -> Tensor:
    """Whether the token at each position in `query` sees the one in `key`."""
    before = prefix if isinstance(prefix, int) else sum(prefix)
    row, column = (query - before) // (grid[1] * grid[2]), (key - before) // (grid[1] * grid[2])
    seen = (row < 0) | (column < 0) | ((row // (chunk or 1) - column // (chunk or 1)).abs() <= radius)
    if anchors in ("both", "rows"):
        seen = seen | (row == 0) | (row == grid[0] - 1)
    if anchors in ("both", "columns"):
        seen = seen | (column == 0) | (column == grid[0] - 1)
    return seen


def window_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Sequence[int],
    prefix: int | Sequence[int] = (),
    chunk: int = 5,
    radius: int = 1,
    anchors: str = "both",
    scale: float | None = None,
) -> Tensor:
    """`tileway.vdn.window_attention`."""
    at = torch.arange(q.shape[1], device=q.device)
    visible = sees(at[:, None], at, grid=grid, prefix=prefix, chunk=chunk, radius=radius, anchors=anchors)
    return attention(q, k, v, visible[None, None], scale)[0]
