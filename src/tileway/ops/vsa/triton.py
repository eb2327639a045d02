"""The `triton` route: each step of `reference.py` as launches of the kernels in `kernels_triton`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileway.kernels_triton.block_sparse import sparse_dkdv, sparse_dq, sparse_forward, token_list
from tileway.kernels_triton.common.launch import Schedule, Strided, launch, strided
from tileway.kernels_triton.common.tiles import PART
from tileway.kernels_triton.tiles import gate_backward as gating
from tileway.kernels_triton.tiles import tile_mean as mean
from tileway.kernels_triton.tiles import tile_mean_backward as mean_backward
from tileway.kernels_triton.tiles import tile_scores, topk
from tileway.ops.block_sparse import bits, tables
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.operands import readable
from tileway.ops.vsa.interface import Attended, Gated, Pattern

PROGRAMS_PER_SM = 3  # of a persistent kernel; those that do not fit start late and find the queue empty

pack = bits.pack


def tile_mean(xs: Sequence[Tensor], tiling: Tiling, sizes: Tensor | None) -> Tensor:
    batch, _, heads, dim = xs[0].shape
    means = xs[0].new_empty(len(xs), batch, tiling.num_tiles, heads, dim)
    for x, result in zip(xs, means, strict=True):
        _by_strips(mean.tile_mean, x, result, tiling, sizes)
    return means


def tile_mean_backward(d_mean: Tensor, tiling: Tiling, sizes: Tensor | None) -> Tensor:
    dx = d_mean.new_empty(d_mean.shape[0], tiling.num_tokens, *d_mean.shape[2:])
    _by_strips(mean_backward.tile_mean_backward, d_mean, dx, tiling, sizes)
    return dx


def topk_mask(scores: Tensor, k: int) -> Tensor:
    mask = scores.new_empty(scores.shape, dtype=torch.bool)
    _best(scores.contiguous(), k, 0, mask.view(1, -1, scores.shape[-1]))
    return mask


def choose(q_mean: Tensor, k_mean: Tensor, scale: float, topk: int, always: int, into: Tensor) -> None:
    (batch, rows, heads, dim), columns = q_mean.shape, k_mean.shape[1]
    scores = q_mean.new_empty(batch, heads, rows, columns, dtype=torch.float32)
    side = tile_scores.SIDE.value
    programs = batch * heads * -(-rows // side) * -(-columns // side)
    operands = _rows(q_mean), _rows(k_mean), scores, float(scale)
    launch(tile_scores.tile_scores, scores.device, programs, *operands, heads, rows, columns, dim)
    _best(scores, topk, always, into.view(batch * heads, rows, -1))


def attend(
    qkv: Sequence[Tensor], pattern: Pattern, scale: float, gated: Gated | None = None, bare: torch.dtype | None = None
) -> Attended:
    q = qkv[0]
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
    sparse = None if bare is None else q.new_empty(q.shape, dtype=bare)
    operands = *map(_rows, (*qkv, out, sparse)), lse, *_gate(gated), float(scale), scale < 0
    _by_parts(sparse_forward.sparse_forward, sparse_forward.SCHEDULE, q, pattern, operands)
    return Attended(out, lse, sparse)


def attend_backward(
    d_out: Tensor,
    qkv: Sequence[Tensor],
    result: Attended,
    pattern: Pattern,
    scale: float,
    d_means: Sequence[Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    q, lse = qkv[0], result.lse.contiguous()
    dq, dk, dv = (x.new_empty(x.shape) for x in qkv)
    dq_mean, dk_mean, dv_mean = map(_rows, d_means or (None,) * 3)
    shared = *map(_rows, (*qkv, d_out)), lse.new_empty(*lse.mT.shape, 2)
    of_queries = *shared, _rows(result.out), lse, _rows(dq), dq_mean, float(scale)
    _by_parts(sparse_dq.sparse_dq, sparse_dq.SCHEDULE, q, pattern, of_queries)
    of_keys = *shared, _rows(dk), _rows(dv), dk_mean, dv_mean, float(scale)
    _by_parts(sparse_dkdv.sparse_dkdv, sparse_dkdv.SCHEDULE, q, pattern, of_keys, owns_keys=True)
    return dq, dk, dv


def gate_backward(d_out: Tensor, gated: Gated, tiling: Tiling, wanted: bool) -> tuple[Tensor, Tensor | None]:
    batch, tiles, heads, dim = gated.coarse.shape
    d_coarse, d_gate = d_out.new_empty(gated.coarse.shape), d_out.new_empty(d_out.shape) if wanted else None
    operands = _rows(d_out), *_gate(gated), _rows(d_coarse), _rows(d_gate), *_members(tiling, None, d_out.device)
    launch(gating.gate_backward, d_out.device, batch * tiles * heads, *operands, heads, tiles, _split(tiling), dim)
    return d_coarse, d_gate


def _by_parts(
    kernel: Any, schedule: Schedule, q: Tensor, pattern: Pattern, operands: Sequence[object], owns_keys: bool = False
) -> None:
    """Launch an attention kernel, whose items of work are the parts of one side's tiles."""
    (batch, tokens, heads, dim), device, split = q.shape, q.device, _split(pattern.queries)
    tiles = pattern.queries.num_tiles, pattern.keys.num_tiles
    owned, listed = (count << split for count in (tiles[::-1] if owns_keys else tiles))
    items = batch * heads * owned
    processors = torch.cuda.get_device_properties(device).multi_processor_count if q.is_cuda else 1
    programs = min(items, processors * PROGRAMS_PER_SM)
    words = min(listed, token_list.ROUND.value) * token_list.WORDS_PER_PART.value
    queue, scratch = q.new_zeros(1, dtype=torch.int32), q.new_empty(programs, words, dtype=torch.int32)
    masks = (1, 1) if pattern.bits is None else pattern.bits.shape[:2]
    launch(
        kernel, device, programs, *operands, queue, scratch, pattern.bits,
        *_members(pattern.queries, None, device), *_members(pattern.keys, pattern.sizes, device),
        items, heads, tokens, *tiles, split, *masks,
        DIM=dim, STEP=schedule.step, num_warps=schedule.warps, num_stages=schedule.stages,
    )  # fmt: skip


def _by_strips(kernel: Any, source: Tensor, target: Tensor, tiling: Tiling, sizes: Tensor | None) -> None:
    """Launch a kernel whose programs own a strip of columns of one tile and head."""
    (batch, _, heads, dim), tiles = source.shape, tiling.num_tiles
    width = 64 if dim <= 64 else 128
    operands = _rows(source), _rows(target), *_members(tiling, sizes, source.device)
    programs = batch * tiles * heads * -(-dim // width)
    launch(kernel, source.device, programs, *operands, heads, tiles, tiling.volume, dim, width)


def _best(scores: Tensor, k: int, always: int, into: Tensor) -> None:
    """`into` is `[matrices, rows, flags or words]`."""
    (matrices, rows, _), columns = into.shape, scores.shape[-1]
    counts = columns, min(k, columns), always, rows, *into.stride()[:2]
    launch(topk.topk, scores.device, matrices * rows, scores, into, *counts, into.dtype == torch.int32, num_warps=1)


def _rows(x: Tensor | None) -> Strided | None:
    return None if x is None else strided(readable(x))


def _gate(gated: Gated | None) -> tuple[Strided | None, float, Strided | None]:
    """The gate as a tensor or else as a number, and the coarse rows."""
    gate, coarse = gated or (0.0, None)
    return (_rows(gate), 0.0, _rows(coarse)) if isinstance(gate, Tensor) else (None, float(gate), _rows(coarse))


def _members(tiling: Tiling, sizes: Tensor | None, device: torch.device) -> tuple[Tensor, Tensor]:
    tokens, counts = tables.members(tiling, device)
    return tokens, counts if sizes is None else sizes


def _split(tiling: Tiling) -> int:
    """The base-2 logarithm of the number of parts in a tile."""
    return int(tiling.volume // PART.value).bit_length() - 1
