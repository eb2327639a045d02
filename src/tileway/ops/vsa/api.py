"""The public functions of video sparse attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, overload

from torch import Tensor

from tileway.ops.block_sparse import masks
from tileway.ops.validate import under_autocast
from tileway.ops.vsa import ops, stages


@overload
def vsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Sequence[int],
    sparsity: float | None = ...,
    topk: int | None = ...,
    mask: Tensor | None = ...,
    gate: Tensor | float = ...,
    tile: Sequence[int] = ...,
    prefix: Sequence[int] | int = ...,
    scale: float | None = ...,
    return_mask: Literal[False] = ...,
    precision: str = ...,
) -> Tensor: ...
@overload
def vsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Sequence[int],
    sparsity: float | None = ...,
    topk: int | None = ...,
    mask: Tensor | None = ...,
    gate: Tensor | float = ...,
    tile: Sequence[int] = ...,
    prefix: Sequence[int] | int = ...,
    scale: float | None = ...,
    return_mask: Literal[True],
    precision: str = ...,
) -> tuple[Tensor, Tensor]: ...
def vsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Sequence[int],
    sparsity: float | None = None,
    topk: int | None = None,
    mask: Tensor | None = None,
    gate: Tensor | float = 0.0,
    tile: Sequence[int] = (4, 4, 4),
    prefix: Sequence[int] | int = (),
    scale: float | None = None,
    return_mask: bool = False,
    precision: str = "full",
) -> Tensor | tuple[Tensor, Tensor]:
    """Video sparse attention, in the model's own token order.

    Attention between tile means scores every pair of tiles. Each query tile then attends in full to its best key
    tiles, and `gate` times the means' attention output is added.

    Args:
        q: Queries, `[batch, seq, heads, dim]` with any strides: the prefix segments, then the video in raster order.
        k: Keys, of q's shape.
        v: Values, of q's shape.
        grid: The video's `(frames, height, width)` in tokens.
        sparsity: The share of video tiles that a query tile skips. Give one of `sparsity`, `topk` and `mask`.
        topk: The number of video tiles that a query tile takes.
        mask: The tiles to take: bool `[batch or 1, heads or 1, tiles, tiles]`.
        gate: A number or a tensor of q's shape. With the number 0, `sparsity=0` is dense attention.
        tile: A tile's extents, with a volume of 64, 128 or 256.
        prefix: Lengths of the segments before the video. Their tokens see all and are seen by all.
        scale: The factor on the scores; `dim ** -0.5` by default.
        return_mask: Also return the tiles that were taken, as bool `[batch, heads, tiles, tiles]`.
        precision: "full", or "int8" to allow 8-bit products between tokens on the routes that have them. "int8" is for
            inference only, and takes the same tiles.
    """
    q, k, v, gate = under_autocast(q, k, v, gate)
    results = ops.call_vsa(q, k, v, gate, mask, grid, sparsity, topk, tile, prefix, scale, return_mask, precision)
    out: Tensor = results[0]
    if not return_mask:
        return out
    chosen = results[1]
    return out, masks.unpack(chosen, chosen.shape[2]).expand(q.shape[0], q.shape[2], -1, -1).contiguous()


@overload
def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    *,
    block: int = ...,
    kv_sizes: Tensor | None = ...,
    scale: float | None = ...,
    return_lse: Literal[False] = ...,
    precision: str = ...,
) -> Tensor: ...
@overload
def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    *,
    block: int = ...,
    kv_sizes: Tensor | None = ...,
    scale: float | None = ...,
    return_lse: Literal[True],
    precision: str = ...,
) -> tuple[Tensor, Tensor]: ...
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
    precision: str = "full",
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of each block of queries over the key blocks that its row of `mask` selects.

    Args:
        q: Queries, `[batch, seq, heads, dim]`, in tile order. The length is a multiple of `block`.
        k: Keys, likewise. Their length may differ from q's.
        v: Values, of k's shape.
        mask: Bool `[batch or 1, heads or 1, query blocks, key blocks]`. An empty row gives zeros.
        block: 64, 128 or 256.
        kv_sizes: `[key blocks]` integers: only so many keys of each block exist.
        scale: The factor on the scores; `dim ** -0.5` by default.
        return_lse: Also return the natural log of the softmax denominator, fp32 `[batch, seq, heads]`.
        precision: "full", or "int8" to allow 8-bit products on the routes that have them, for inference only.
    """
    out, lse, _ = stages.call_attention(*under_autocast(q, k, v), mask, kv_sizes, block, scale, return_lse, precision)
    return (out, lse) if return_lse else out


def block_mean(x: Tensor, *, block: int = 64, sizes: Tensor | None = None) -> Tensor:
    """`[B, N·block, H, D]` to `[B, N, H, D]`: the mean of each block's first `sizes[j]` rows, or zeros for none."""
    mean: Tensor = stages.call_mean(x, sizes, block)
    return mean


def topk_mask(scores: Tensor, k: int) -> Tensor:
    """A bool mask of exactly `min(k, n)` entries along the last axis. Ties go to the lower index; NaN ranks last."""
    mask: Tensor = stages.call_topk(scores, k)
    return mask
