"""The `triton` route: each step of `reference.py` as launches of the kernels in `kernels_triton`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tileway.kernels_triton.common.launch import launch
from tileway.kernels_triton.tiles import gate_backward as gating
from tileway.kernels_triton.tiles import tile_mean, tile_mean_backward, tile_scores
from tileway.kernels_triton.tiles import topk as best
from tileway.ops.block_sparse.padding import padded, resize_all
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.block_sparse.triton import members, part_bits, rows
from tileway.ops.plans import as_is
from tileway.ops.vsa.interface import Choice, Gate, Gated, Tiled, Top, padded_choice


def mean(tensors: Tiled, tiling: Tiling) -> Tensor:
    xs, sizes = tensors
    batch, _, heads, dim = xs[0].shape
    means = xs[0].new_empty(len(xs), batch, tiling.num_tiles, heads, dim)
    for x, result in zip(xs, means, strict=True):
        _by_strips(tile_mean.tile_mean, x, result, tiling, sizes)
    return means


def mean_backward(tensors: Tiled, tiling: Tiling) -> Tensor:
    (d_mean,), sizes = tensors
    dx = d_mean.new_empty(d_mean.shape[0], tiling.num_tokens, *d_mean.shape[2:])
    _by_strips(tile_mean_backward.tile_mean_backward, d_mean, dx, tiling, sizes)
    return dx


def topk(scores: Tensor, k: int) -> Tensor:
    mask = scores.new_empty(scores.shape, dtype=torch.bool)
    _best(scores.contiguous(), k, 0, mask.view(1, -1, scores.shape[-1]))
    return mask


def choose(tensors: Choice, top: Top) -> None:
    q_mean, k_mean, into = top.views(*tensors)
    (batch, queries, heads, dim), keys, side = q_mean.shape, k_mean.shape[1], tile_scores.SIDE.value
    scores = q_mean.new_empty(batch, heads, queries, keys, dtype=torch.float32)
    programs = batch * heads * -(-queries // side) * -(-keys // side)
    operands = rows(q_mean), rows(k_mean), scores, float(top.scale)
    launch(tile_scores.tile_scores, scores.device, programs, *operands, heads, queries, keys, dim)
    _best(scores, top.k, top.always, into.view(batch * heads, queries, -1))


def gate_backward(x: Gated, gate: Gate) -> tuple[Tensor, Tensor | None]:
    d_out, (batch, tiles, heads, dim) = x.d_out, x.coarse.shape
    d_coarse, d_gate = d_out.new_empty(x.coarse.shape), d_out.new_empty(d_out.shape) if gate.has_gradient else None
    operands = rows(d_out), rows(x.gate), float(gate.number), rows(x.coarse), rows(d_coarse), rows(d_gate)
    layout = *members(gate.tiling, None, d_out.device), heads, tiles, part_bits(gate.tiling), dim
    launch(gating.gate_backward, d_out.device, batch * tiles * heads, *operands, *layout)
    return d_coarse, d_gate


prepare_mean, prepare_mean_backward = as_is(mean), as_is(mean_backward)
prepare_topk, prepare_choice = as_is(topk), padded_choice(as_is(choose))
# A program holds whole heads, and Triton's blocks are powers of two.
prepare_gate_backward = padded(as_is(gate_backward), lambda pad, x: Gated(*resize_all(pad, x)), resize_all)


def _by_strips(kernel: Any, source: Tensor, target: Tensor, tiling: Tiling, sizes: Tensor | None) -> None:
    """Launches a kernel whose programs own a strip of columns of one tile and head."""
    (batch, _, heads, dim), tiles = source.shape, tiling.num_tiles
    width = 64 if dim <= 64 else 128
    operands = rows(source), rows(target), *members(tiling, sizes, source.device)
    programs = batch * tiles * heads * -(-dim // width)
    launch(kernel, source.device, programs, *operands, heads, tiles, tiling.volume, dim, width)


def _best(scores: Tensor, k: int, always: int, into: Tensor) -> None:
    """`into` is `[matrices, rows, flags or words]`."""
    (matrices, count, _), columns = into.shape, scores.shape[-1]
    counts = columns, min(k, columns), always, count, *into.stride()[:2]
    launch(best.topk, scores.device, matrices * count, scores, into, *counts, into.dtype == torch.int32, num_warps=1)
