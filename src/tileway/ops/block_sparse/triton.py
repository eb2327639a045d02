"""The engine's `triton` route: each step of `reference.py` as launches of the kernels in `kernels_triton`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileway.kernels_triton.block_sparse import sparse_dkdv, sparse_dq, sparse_forward, token_list
from tileway.kernels_triton.common.launch import Schedule, Strided, launch, steps, strided
from tileway.kernels_triton.common.tiles import PART
from tileway.ops.block_sparse import masks, padding, tables
from tileway.ops.block_sparse.interface import Attended, Backward, Forward, Gradients, Settings
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.operands import readable
from tileway.ops.plans import as_is
from tileway.runtime.kernel import multiprocessors

PROGRAMS_PER_SM = 3  # Those that do not fit start late, and find the persistent kernel's queue empty.


def forward(x: Forward, settings: Settings) -> Attended:
    q, scale = x.q, float(settings.scale)
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32)
    ungated = None if settings.ungated is None else q.new_empty(q.shape, dtype=settings.ungated)
    gated = rows(x.gate), float(settings.gate_number), rows(x.coarse)
    key_mask = (None, 0, 0) if x.mask.keys is None else (x.mask.keys, *steps(x.mask.keys))
    keys = x.k.shape[1], q.shape[2] // x.k.shape[2], *key_mask
    operands = *map(rows, (q, x.k, x.v, out, ungated)), lse, *gated, scale, scale < 0, *keys
    _launch(sparse_forward.sparse_forward, sparse_forward.SCHEDULE, x, settings, operands)
    return Attended(out, lse, ungated)


def backward(x: Backward, settings: Settings) -> Gradients:
    lse, scale = x.lse.contiguous(), float(settings.scale)
    dq, dk, dv = (each.new_empty(each.shape) for each in (x.q, x.k, x.v))
    dq_mean, dk_mean, dv_mean = map(rows, x.d_means or (None,) * 3)
    shared = *map(rows, (x.q, x.k, x.v, x.d_out)), lse.new_empty(*lse.mT.shape, 2)
    of_queries = *shared, rows(x.out), lse, rows(dq), dq_mean, scale
    _launch(sparse_dq.sparse_dq, sparse_dq.SCHEDULE, x, settings, of_queries)
    of_keys = *shared, rows(dk), rows(dv), dk_mean, dv_mean, scale
    _launch(sparse_dkdv.sparse_dkdv, sparse_dkdv.SCHEDULE, x, settings, of_keys, owns_keys=True)
    return dq, dk, dv


prepare_pack = as_is(masks.pack)
prepare_forward = padding.forward(as_is(forward))
prepare_backward = padding.backward(as_is(backward))


def _launch(
    kernel: Any,
    schedule: Schedule,
    x: Forward | Backward,
    settings: Settings,
    operands: Sequence[object],
    owns_keys: bool = False,
) -> None:
    """Launches an attention kernel, whose work tiles are the parts of one side's tiles."""
    q, (bits, sizes, *_), (queries, keys, *_) = x.q, x.mask, settings
    (batch, tokens, heads, dim), device, split = q.shape, q.device, part_bits(queries)
    tiles = queries.num_tiles, keys.num_tiles
    owned, listed = (count << split for count in (tiles[::-1] if owns_keys else tiles))
    work_tiles = batch * heads * owned
    programs = min(work_tiles, (multiprocessors(device) if q.is_cuda else 1) * PROGRAMS_PER_SM)
    words = min(listed, token_list.ROUND.value) * token_list.WORDS_PER_PART.value
    scratch = q.new_zeros(1, dtype=torch.int32), q.new_empty(programs, words, dtype=torch.int32)
    pattern = bits, *members(queries, None, device), *members(keys, sizes, device)
    counts = work_tiles, heads, tokens, *tiles, split, *((1, 1) if bits is None else bits.shape[:2])
    options = {"DIM": dim, "STEP": schedule.step, "num_warps": schedule.warps, "num_stages": schedule.stages}
    launch(kernel, device, programs, *operands, *scratch, *pattern, *counts, **options)


def rows(x: Tensor | None) -> Strided | None:
    return None if x is None else strided(readable(x))


def members(tiling: Tiling, sizes: Tensor | None, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each tile's tokens, and how many of them exist."""
    tokens, counts = tables.members(tiling, device)
    return tokens, counts if sizes is None else sizes


def part_bits(tiling: Tiling) -> int:
    """The base-2 logarithm of the number of parts in a tile."""
    return int(tiling.volume // PART.value).bit_length() - 1
