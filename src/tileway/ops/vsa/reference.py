"""The definition of VSA's own steps in plain PyTorch. Arithmetic is fp32 (fp64 for fp64), rounded once."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tileway.ops.block_sparse import masks
from tileway.ops.block_sparse.reference import by_head, chunks, divisors, exists, rounded, spread
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.library import without_autocast
from tileway.ops.operands import wide
from tileway.ops.plans import as_is
from tileway.ops.vsa.interface import Choice, Gate, Gated, Tiled, Top


@without_autocast
def mean(tensors: Tiled, tiling: Tiling) -> Tensor:
    xs, sizes = tensors
    is_token, counts = exists(tiling, sizes, xs[0].device)[:, None, None], divisors(tiling, sizes, xs[0].device)
    return torch.stack([(_tile_sum(x.where(is_token, 0), tiling) / counts).to(x.dtype) for x in xs])


def mean_backward(tensors: Tiled, tiling: Tiling) -> Tensor:
    (d_mean,), sizes = tensors
    shares = spread(d_mean.to(wide(d_mean.dtype)) / divisors(tiling, sizes, d_mean.device), tiling)
    return rounded(shares.where(exists(tiling, sizes, d_mean.device)[:, None, None], 0), d_mean.dtype)


def topk(scores: Tensor, k: int) -> Tensor:
    """The k best of each row. A stable ascending sort gives ties to the lower index and puts NaN last."""
    # CUDA sorts by bit pattern, so zeros and NaNs each need one spelling.
    ranks = (0.0 - scores).masked_fill(scores.isnan(), math.nan) if scores.is_floating_point() else ~scores
    best = ranks.argsort(dim=-1, stable=True)[..., :k]
    return scores.new_zeros(scores.shape, dtype=torch.bool).scatter_(-1, best, True)


@without_autocast
def choose(tensors: Choice, top: Top) -> None:
    q_mean, k_mean, into = top.views(*tensors)
    q_mean, k_mean = by_head(q_mean), by_head(k_mean)
    for rows in chunks(q_mean.shape[2], k_mean.shape[:3].numel()):
        best = topk(top.scale * (q_mean[:, :, rows] @ k_mean.mT), top.k)
        into[:, :, rows] = masks.pack(torch.nn.functional.pad(best, (top.always, 0), value=True))


def gate_backward(x: Gated, gate: Gate) -> tuple[Tensor, Tensor | None]:
    d_out, tiling = x.d_out, gate.tiling
    d_coarse = _tile_sum(d_out.to(wide(d_out.dtype)) * (gate.number if x.gate is None else x.gate), tiling)
    d_gate = rounded(d_out * spread(x.coarse, tiling), d_out.dtype) if gate.has_gradient else None
    return rounded(d_coarse, d_out.dtype), d_gate


prepare_mean, prepare_mean_backward = as_is(mean), as_is(mean_backward)
prepare_topk, prepare_choice, prepare_gate_backward = as_is(topk), as_is(choose), as_is(gate_backward)


def _tile_sum(x: Tensor, tiling: Tiling) -> Tensor:
    return torch.unflatten(tiling.tile(x), 1, (tiling.num_tiles, tiling.volume)).sum(2, dtype=wide(x.dtype))
