"""The oracle: the family's arithmetic in the plainest PyTorch, sharing no code with the routes.

Everything is computed in the dtype of the inputs, through dense token masks, and autograd gives the gradients.
In float64 this is the truth; in bf16 or fp16 it is the yardstick of the accuracy rule. Memory is quadratic in tokens.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def attention(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float | None = None) -> tuple[Tensor, Tensor]:
    """`(out, lse)` of attention where `visible [B, H, queries, keys]` holds. A key that none sees may hold NaN."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    seen = visible.any(dim=2)[..., None]
    k, v = k.where(seen, 0), v.where(seen, 0)
    scores = (q * (q.shape[-1] ** -0.5 if scale is None else scale)) @ k.mT
    scores = scores.masked_fill(~visible, -math.inf)
    empty = ~visible.any(dim=3, keepdim=True)
    weights = scores.masked_fill(empty, 0).softmax(dim=3).masked_fill(empty, 0)
    lse = scores.detach().to(torch.promote_types(q.dtype, torch.float32)).logsumexp(dim=3)
    return (weights @ v).transpose(1, 2), lse.transpose(1, 2)


def tile_of_token(grid: Sequence[int], tile: Sequence[int] = (4, 4, 4), prefix: int | Sequence[int] = ()) -> Tensor:
    """The number of the tile that each token of the sequence belongs to."""
    volume = math.prod(tile)
    parts, first = [], 0
    for length in [prefix] if isinstance(prefix, int) else prefix:
        parts.append(first + torch.arange(length) // volume)
        first += math.ceil(length / volume)
    t, h, w = (torch.arange(size) // side for size, side in zip(grid, tile, strict=True))
    rows, columns = math.ceil(grid[1] / tile[1]), math.ceil(grid[2] / tile[2])
    video = (t[:, None, None] * rows + h[:, None]) * columns + w
    return torch.cat([*parts, first + video.flatten()])


def tile_means(x: Tensor, tiles: Tensor) -> Tensor:
    """`[B, tiles, H, D]`: the mean of each tile's tokens, given the tile of each token."""
    by_tile = torch.split(x[:, tiles.argsort(stable=True)], tiles.bincount().tolist(), dim=1)
    return torch.stack([tokens.mean(dim=1) for tokens in by_tile], dim=1)


def coarse_attention(q: Tensor, k: Tensor, v: Tensor, tiles: Tensor, scale: float | None = None) -> Tensor:
    """`[B, tiles, H, D]`: attention between all the tile means."""
    q, k, v = (tile_means(x, tiles) for x in (q, k, v))
    everything = q.new_ones(1, 1, q.shape[1], k.shape[1], dtype=torch.bool)
    return attention(q, k, v, everything, scale)[0]


def vsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Sequence[int],
    mask: Tensor,
    gate: float | Tensor = 0.0,
    tile: Sequence[int] = (4, 4, 4),
    prefix: int | Sequence[int] = (),
    scale: float | None = None,
) -> Tensor:
    """`tileway.vsa` with the choice of tiles given."""
    tiles = tile_of_token(grid, tile, prefix).to(q.device)
    sparse, _ = attention(q, k, v, mask[:, :, tiles][:, :, :, tiles], scale)
    if not isinstance(gate, Tensor) and gate == 0:
        return sparse
    return sparse + gate * coarse_attention(q, k, v, tiles, scale)[:, tiles]


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    *,
    block: int = 64,
    kv_sizes: Tensor | None = None,
    scale: float | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`tileway.block_sparse_attention`."""
    visible = mask.repeat_interleave(block, dim=2).repeat_interleave(block, dim=3)
    if kv_sizes is not None:
        visible = visible & _real_rows(kv_sizes, block).flatten()
    out, lse = attention(q, k, v, visible, scale)
    return (out, lse) if return_lse else out


def block_mean(x: Tensor, *, block: int = 64, sizes: Tensor | None = None) -> Tensor:
    """`tileway.block_mean`."""
    blocks = torch.unflatten(x, 1, (x.shape[1] // block, block))
    if sizes is None:
        return blocks.mean(dim=2)
    real = _real_rows(sizes, block)[:, :, None, None]
    return blocks.where(real, 0).sum(dim=2) / sizes.clamp(min=1)[:, None, None]


def topk_mask(scores: Tensor, k: int) -> Tensor:
    """`tileway.topk_mask`."""
    # An ascending stable sort puts NaN last and keeps ties in the order of their indices.
    best = (-scores.detach()).argsort(dim=-1, stable=True)[..., :k]
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, best, True)


def _real_rows(sizes: Tensor, block: int) -> Tensor:
    return torch.arange(block, device=sizes.device) < sizes[:, None]
