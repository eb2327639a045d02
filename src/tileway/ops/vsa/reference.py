"""The definition of each step, in plain PyTorch. Arithmetic is fp32 (fp64 for fp64), rounded once at the end."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tileway.ops.block_sparse import bits
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.library import without_autocast
from tileway.ops.operands import wide
from tileway.ops.vsa.interface import Attended, Gated, Pattern

CHUNK = 1 << 24  # scores held at once, so that memory stays linear in tokens

pack = bits.pack


@without_autocast
def tile_mean(xs: Sequence[Tensor], tiling: Tiling, sizes: Tensor | None) -> Tensor:
    """The mean of each tile's first `sizes` tokens, for each tensor: `[len(xs), B, tiles, H, D]`."""
    exists, counts = _exists(tiling, sizes, xs[0].device), _counts(tiling, sizes, xs[0].device)
    return torch.stack([(_tile_sum(x.where(exists[:, None, None], 0), tiling) / counts).to(x.dtype) for x in xs])


def tile_mean_backward(d_mean: Tensor, tiling: Tiling, sizes: Tensor | None) -> Tensor:
    shares = _spread(d_mean.to(wide(d_mean.dtype)) / _counts(tiling, sizes, d_mean.device), tiling)
    return _rounded(shares.where(_exists(tiling, sizes, d_mean.device)[:, None, None], 0), d_mean.dtype)


def topk_mask(scores: Tensor, k: int) -> Tensor:
    """The k best of each row. A stable ascending sort gives ties to the lower index and puts NaN last."""
    # CUDA sorts by bit pattern, so zeros and NaNs each need one spelling.
    ranks = (0.0 - scores).masked_fill(scores.isnan(), math.nan) if scores.is_floating_point() else ~scores
    best = ranks.argsort(dim=-1, stable=True)[..., :k]
    return scores.new_zeros(scores.shape, dtype=torch.bool).scatter_(-1, best, True)


@without_autocast
def choose(q_mean: Tensor, k_mean: Tensor, scale: float, topk: int, always: int, into: Tensor) -> None:
    """Write each query tile's bit row: `always` tiles that all take, then its `topk` best of `k_mean`'s."""
    q_mean, k_mean = _by_head(q_mean), _by_head(k_mean)
    for rows in _chunks(q_mean, k_mean):
        best = topk_mask(scale * (q_mean[:, :, rows] @ k_mean.mT), topk)
        into[:, :, rows] = pack(torch.nn.functional.pad(best, (always, 0), value=True))


@without_autocast
def attend(
    qkv: Sequence[Tensor], pattern: Pattern, scale: float, gated: Gated | None = None, bare: torch.dtype | None = None
) -> Attended:
    """Softmax attention over the pattern's keys, plus the gated term. `bare` asks for a copy without that term."""
    q, k, v = _operands(qkv, pattern)
    out, lse = torch.empty_like(q), q.new_empty(q.shape[:3])
    for rows, weights, row_lse in _softmax(q, k, pattern, scale):
        out[:, :, rows], lse[:, :, rows] = weights @ v, row_lse
    total = sparse = out.transpose(1, 2)
    if gated is not None:
        total = sparse + gated.gate * _spread(gated.coarse, pattern.queries)
    return Attended(
        _rounded(total, qkv[0].dtype), _rounded(lse.mT, torch.float32), None if bare is None else _rounded(sparse, bare)
    )


@without_autocast
def attend_backward(
    d_out: Tensor,
    qkv: Sequence[Tensor],
    result: Attended,  # the kernels reuse it; the definition recomputes
    pattern: Pattern,
    scale: float,
    d_means: Sequence[Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv of the bare attention, plus what flows back from the gradients of their tile means."""
    (q, k, v), d_out = _operands(qkv, pattern), _by_head(d_out)
    dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for rows, weights, _ in _softmax(q, k, pattern, scale):
        d_weights = d_out[:, :, rows] @ v.mT
        d_scores = scale * weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))
        dq[:, :, rows] = d_scores @ k
        dk += d_scores.mT @ q[:, :, rows]
        dv += weights.mT @ d_out[:, :, rows]
    grads = [grad.transpose(1, 2) for grad in (dq, dk, dv)]
    for grad, d_mean in zip(grads, d_means or (), strict=False):
        grad += tile_mean_backward(d_mean.to(grad.dtype), pattern.keys, None)  # noqa: PLW2901
    dq, dk, dv = (_rounded(grad, qkv[0].dtype) for grad in grads)
    return dq, dk, dv


def gate_backward(d_out: Tensor, gated: Gated, tiling: Tiling, wanted: bool) -> tuple[Tensor, Tensor | None]:
    """The gradients of the coarse rows and, if `wanted`, of the gate, both in `d_out`'s dtype."""
    d_coarse = _tile_sum(d_out.to(wide(d_out.dtype)) * gated.gate, tiling)
    d_gate = _rounded(d_out * _spread(gated.coarse, tiling), d_out.dtype) if wanted else None
    return _rounded(d_coarse, d_out.dtype), d_gate


def _softmax(q: Tensor, k: Tensor, pattern: Pattern, scale: float) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Chunks of query rows with their attention weights and lse."""
    query_tiles, key_tiles = _tiles(pattern.queries, q.device), _tiles(pattern.keys, q.device)
    exists = _exists(pattern.keys, pattern.sizes, q.device)
    poison = (_counts(pattern.keys, pattern.sizes, q.device).flatten() * 0)[key_tiles]
    for rows in _chunks(q, k):
        scores = (scale * (q[:, :, rows] @ k.mT)).where(exists, -math.inf) + poison
        if pattern.bits is not None:
            chosen = bits.unpack(pattern.bits[:, :, query_tiles[rows]], pattern.keys.num_tiles)
            scores = scores.where(chosen[..., key_tiles], -math.inf)
        lse = scores.logsumexp(-1)
        yield rows, scores.softmax(-1).masked_fill(lse.isneginf()[..., None], 0), lse


def _operands(qkv: Sequence[Tensor], pattern: Pattern) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v by head. Rows that take no part become zeros, since they may hold NaN."""
    q, k, v = map(_by_head, qkv)
    used = _exists(pattern.keys, pattern.sizes, k.device)
    if pattern.bits is not None:
        mask = bits.unpack(pattern.bits, pattern.keys.num_tiles)
        used = used & mask.any(2)[..., _tiles(pattern.keys, k.device)]
        q = q.where(mask.any(3)[..., _tiles(pattern.queries, q.device), None], 0)
    return q, k.where(used[..., None], 0), v.where(used[..., None], 0)


def _chunks(q: Tensor, k: Tensor) -> Iterator[slice]:
    step = max(CHUNK // k.shape[:3].numel(), 64)
    return (slice(start, start + step) for start in range(0, q.shape[2], step))


def _tiles(tiling: Tiling, device: torch.device) -> Tensor:
    """Each token's tile."""
    return tiling.positions(device) // tiling.volume


def _exists(tiling: Tiling, sizes: Tensor | None, device: torch.device) -> Tensor:
    """Whether each token is among the first `sizes` of its tile."""
    sizes = tiling.sizes(device) if sizes is None else sizes
    sizes = sizes.masked_fill(sizes < 0, tiling.volume)  # out of range: its rows must take part, to turn into NaN
    return tiling.positions(device) % tiling.volume < sizes[_tiles(tiling, device)]


def _counts(tiling: Tiling, sizes: Tensor | None, device: torch.device) -> Tensor:
    """What divides each tile's sum, as `[tiles, 1, 1]`: NaN for a size out of range."""
    sizes = tiling.sizes(device) if sizes is None else sizes
    return sizes.clamp(min=1).float().masked_fill((sizes < 0) | (sizes > tiling.volume), math.nan)[:, None, None]


def _tile_sum(x: Tensor, tiling: Tiling) -> Tensor:
    return torch.unflatten(tiling.tile(x), 1, (tiling.num_tiles, tiling.volume)).sum(2, dtype=wide(x.dtype))


def _spread(rows: Tensor, tiling: Tiling) -> Tensor:
    """Each token's row of a `[B, tiles, H, D]` tensor."""
    return rows[:, _tiles(tiling, rows.device)]


def _by_head(x: Tensor) -> Tensor:
    return _rounded(x.transpose(1, 2), wide(x.dtype))


def _rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)
