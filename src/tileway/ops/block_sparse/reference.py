"""The definition of block-sparse attention in plain PyTorch. Arithmetic is fp32 (fp64 for fp64), rounded once."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from tileway.ops.block_sparse import masks
from tileway.ops.block_sparse.interface import Attended, Backward, Forward, Gradients, Mask, Settings
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.library import without_autocast
from tileway.ops.operands import wide
from tileway.ops.plans import as_is

CHUNK = 1 << 24  # So many scores are held at once, so that memory stays linear in tokens.


@without_autocast
def forward(x: Forward, settings: Settings) -> Attended:
    """Softmax attention over the mask's keys, plus the gated term."""
    q, k, v = _operands(x, settings)
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:3])
    for rows, weights, row_lse in _softmax(q, k, x.mask, settings):
        out[:, :, rows], lse[:, :, rows] = weights @ v, row_lse
    gated = ungated = out.transpose(1, 2)
    if x.coarse is not None:
        gated = ungated + (settings.gate_number if x.gate is None else x.gate) * spread(x.coarse, settings.queries)
    extra = None if settings.ungated is None else rounded(ungated, settings.ungated)
    return Attended(rounded(gated, x.q.dtype), rounded(lse.mT, torch.float32), extra)


@without_autocast
def backward(x: Backward, settings: Settings) -> Gradients:
    """The gradients of the ungated attention, plus their shares of `d_means`. It needs neither `out` nor `lse`."""
    (q, k, v), d_out = _operands(x, settings), by_head(x.d_out)
    dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for rows, weights, _ in _softmax(q, k, x.mask, settings):
        d_weights = d_out[:, :, rows] @ v.mT
        d_scores = settings.scale * weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))
        dq[:, :, rows] = d_scores @ k
        dk += d_scores.mT @ q[:, :, rows]
        dv += weights.mT @ d_out[:, :, rows]
    gradients = [gradient.transpose(1, 2) for gradient in (dq, dk, dv)]
    for gradient, d_mean in zip(gradients, x.d_means or (), strict=False):
        gradient.add_(spread(d_mean.to(gradient.dtype) / divisors(settings.keys, None, q.device), settings.keys))
    dq, dk, dv = (rounded(gradient, x.q.dtype) for gradient in gradients)
    return dq, dk, dv


prepare_pack, prepare_forward, prepare_backward = as_is(masks.pack), as_is(forward), as_is(backward)


def _softmax(q: Tensor, k: Tensor, mask: Mask, settings: Settings) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Chunks of query rows with their attention weights and lse."""
    keys, device = settings.keys, q.device
    query_tiles, key_tiles = _tiles(settings.queries, device), _tiles(keys, device)
    is_key = _is_key(mask, keys, device)[..., None, :]
    poison = (divisors(keys, mask.sizes, device).flatten() * 0)[key_tiles]
    for rows in chunks(q.shape[2], k.shape[:3].numel()):
        scores = (settings.scale * (q[:, :, rows] @ k.mT)).where(is_key, -math.inf) + poison
        if mask.bits is not None:
            chosen = masks.unpack(mask.bits[:, :, query_tiles[rows]], keys.num_tiles)
            scores = scores.where(chosen[..., key_tiles], -math.inf)
        lse = scores.logsumexp(-1)
        yield rows, scores.softmax(-1).masked_fill(lse.isneginf()[..., None], 0), lse


def _operands(x: Forward | Backward, settings: Settings) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v by query head. Rows that take no part become zeros, since they may hold NaN."""
    q, k, v = by_head(x.q), by_head(x.k), by_head(x.v)
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    is_used = _is_key(x.mask, settings.keys, k.device)
    if x.mask.bits is not None:
        selects, is_selected = _tiles_in_use(x.mask.bits, settings.keys.num_tiles)
        is_used = is_used & is_selected[..., _tiles(settings.keys, k.device)]
        q = q.where(selects[..., _tiles(settings.queries, q.device), None], 0)
    return q, k.where(is_used[..., None], 0), v.where(is_used[..., None], 0)


def _is_key(mask: Mask, keys: Tiling, device: torch.device) -> Tensor:
    """Whether each key exists. The result broadcasts to `[B, H, keys]`."""
    return exists(keys, mask.sizes, device) if mask.keys is None else mask.keys[:, None]


def _tiles_in_use(bits: Tensor, key_tiles: int) -> tuple[Tensor, Tensor]:
    """Whether each query tile selects any key tile, and whether each key tile is selected by any."""
    selects = bits.new_empty(bits.shape[:3], dtype=torch.bool)
    is_selected = bits.new_zeros((*bits.shape[:2], key_tiles), dtype=torch.bool)
    for rows in chunks(bits.shape[2], is_selected.numel()):
        mask = masks.unpack(bits[:, :, rows], key_tiles)
        selects[:, :, rows] = mask.any(3)
        is_selected |= mask.any(2)
    return selects, is_selected


def chunks(rows: int, scores_per_row: int) -> Iterator[slice]:
    step = max(CHUNK // scores_per_row, 64)
    return (slice(start, start + step) for start in range(0, rows, step))


def _tiles(tiling: Tiling, device: torch.device) -> Tensor:
    """Each token's tile."""
    return tiling.positions(device) // tiling.volume


def exists(tiling: Tiling, sizes: Tensor | None, device: torch.device) -> Tensor:
    """Whether each token is among the first `sizes` of its tile."""
    sizes = tiling.sizes(device) if sizes is None else sizes
    sizes = sizes.masked_fill(sizes < 0, tiling.volume)  # The rows of a size out of range take part, to become NaN.
    return tiling.positions(device) % tiling.volume < sizes[_tiles(tiling, device)]


def divisors(tiling: Tiling, sizes: Tensor | None, device: torch.device) -> Tensor:
    """What divides each tile's sum, as `[tiles, 1, 1]`: NaN for a size out of range."""
    sizes = tiling.sizes(device) if sizes is None else sizes
    return sizes.clamp(min=1).float().masked_fill((sizes < 0) | (sizes > tiling.volume), math.nan)[:, None, None]


def spread(rows: Tensor, tiling: Tiling) -> Tensor:
    """Each token's row of a `[B, tiles, H, D]` tensor."""
    return rows[:, _tiles(tiling, rows.device)]


def by_head(x: Tensor) -> Tensor:
    return rounded(x.transpose(1, 2), wide(x.dtype))


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)
