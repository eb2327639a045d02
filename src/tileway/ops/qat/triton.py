"""The `triton` route: each step of `reference.py` as launches of the kernels in `kernels_triton/qat`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileway.kernels_triton.common.launch import cdiv, launch, strided
from tileway.kernels_triton.qat import backward, forward, nvfp4, qat_schedules
from tileway.kernels_triton.qat.qat_schedules import Tile
from tileway.ops.operands import copy_reason, readable
from tileway.ops.plans import as_is
from tileway.ops.qat import switches
from tileway.ops.qat.interface import GROUP, Attended, Backward, Qkv, Settings
from tileway.routing.devices import major_of


def quantize(x: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    rows = x[(None,) * (4 - x.ndim)] if x.ndim <= 4 else x.flatten(0, -4)
    batch, tokens, heads, dim = rows.shape
    groups = batch * tokens * heads * cdiv(dim, GROUP)
    is_aligned = dim % GROUP == 0 and copy_reason(rows) is None
    operands = rows, out, groups, tokens, heads, dim, *rows.stride()
    launch(nvfp4.nvfp4_quantize, x.device, cdiv(groups, nvfp4.GROUPS.value), *operands, ALIGNED=is_aligned)
    return out


def attend(qkv: Sequence[Tensor], settings: Settings, trains: bool, long: bool = False) -> Attended:
    """`long` masks only the last tile of keys, so the call must not be causal."""
    q = qkv[0]
    batch, tokens, heads, dim = q.shape
    quantized = _quantize_by_heads(qkv)
    if settings.scale < 0:  # the kernel needs a positive scale
        quantized[0].neg_()

    out = q.new_empty(q.shape)
    high_precision = q.new_empty(q.shape) if trains else None
    lse, row_max = (q.new_empty(batch, tokens, heads, dtype=torch.float32) for _ in range(2))
    results = strided(out), None if high_precision is None else strided(high_precision), lse, row_max

    major = major_of(q.device)
    tile = qat_schedules.forward(major, dim, settings.kv_tile)
    lanes = qat_schedules.lanes(major, settings.kv_tile)
    blocks = cdiv(tokens, tile.queries) * cdiv(dim, forward.WIDTH.value)
    by_blocks(forward.qat_forward, tile, blocks, quantized, results, settings, LANES=lanes, LONG=long)
    return Attended(out, high_precision, lse, row_max)


def attend_backward(
    d_out: Tensor,
    qkv: Sequence[Tensor],
    high_precision: Tensor,
    lse: Tensor,
    row_max: Tensor,
    settings: Settings,
    tiles: tuple[Tile, Tile] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`tiles` replaces the choice of `backward_tiles`."""
    _, q_tokens, _, dim = d_out.shape
    k_tokens = qkv[1].shape[1]
    wide = switches.wide_backward(q_tokens, k_tokens, dim, qkv[0].dtype, settings.causal)
    dq_tile, dkdv_tile = tiles or backward_tiles(d_out.device, dim, wide)

    quantized = _quantize_by_heads(qkv)
    dq, shared = query_gradient(d_out, quantized, high_precision, lse, row_max, settings, dq_tile)

    dk, dv = (x.new_empty(x.shape) for x in qkv[1:])
    operands = *shared, strided(dk), strided(dv)
    blocks = cdiv(k_tokens, dkdv_tile.keys)
    key_axis = qat_schedules.key_axis(major_of(d_out.device))
    by_blocks(backward.qat_dkdv, dkdv_tile, blocks, quantized, operands, settings, KEY_AXIS=key_axis)
    return dq, dk, dv


def backward_tiles(device: torch.device, dim: int, wide: bool) -> tuple[Tile, Tile]:
    """Returns the tiles of the dq kernel and of the dk/dv kernel."""
    major = major_of(device)
    return qat_schedules.dq(major, dim, wide), qat_schedules.dkdv(major, dim, wide)


def query_gradient(
    d_out: Tensor,
    rows: Sequence[Tensor],
    high_precision: Tensor,
    lse: Tensor,
    row_max: Tensor,
    settings: Settings,
    tile: Tile,
) -> tuple[Tensor, tuple[object, ...]]:
    """Runs the backward preprocess and the dq kernel on `rows`, which are q, k and v as `by_blocks` takes them.

    Returns dq, and the operands that a dk/dv kernel takes after `rows`.
    """
    d_out = readable(d_out)
    dq = rows[0].new_empty(d_out.shape)
    row_stats = _preprocess(d_out, high_precision, lse, row_max if settings.dv == "row_max" else lse)
    shared = strided(d_out), row_stats
    by_blocks(backward.qat_dq, tile, cdiv(dq.shape[1], tile.queries), rows, (*shared, strided(dq)), settings)
    return dq, shared


def by_blocks(
    kernel: Any,
    tile: Tile,
    blocks: int,
    qkv: Sequence[Tensor],
    operands: Sequence[object],
    settings: Settings,
    **constants: int,
) -> None:
    """Launches an attention kernel with `blocks` programs to a head. `qkv` is contiguous `[batch, heads, seq, dim]`.

    Left to fuse multiplications and additions, the compiler might choose differently beside a mask or in another tile.
    """
    q, k, _ = qkv
    batch, heads, q_tokens, dim = q.shape
    scalars = float(settings.scale), heads, q_tokens, k.shape[2], int(settings.causal)
    constants |= {"DIM": dim, "QUERIES": tile.queries, "KEYS": tile.keys}
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": False}
    launch(kernel, q.device, batch * heads * blocks, *qkv, *operands, *scalars, **constants, **options)


def _quantize_by_heads(qkv: Sequence[Tensor]) -> list[Tensor]:
    """Quantises q, k and v into the layout that `by_blocks` takes."""
    return [quantize(x.transpose(1, 2)) for x in qkv]


def _preprocess(d_out: Tensor, high_precision: Tensor, lse: Tensor, unit_score: Tensor) -> Tensor:
    """Returns the row statistics that both backward kernels read."""
    batch, tokens, heads, dim = d_out.shape
    blocks = cdiv(tokens, backward.STATS_BLOCK.value)
    row_stats = lse.new_empty(batch, heads, blocks, backward.STATS.value, backward.STATS_BLOCK.value)
    inputs = strided(d_out), strided(readable(high_precision)), lse.contiguous(), unit_score.contiguous()
    operands = *inputs, row_stats, heads, tokens, dim
    launch(backward.qat_backward_preprocess, lse.device, batch * heads * blocks, *operands, enable_fp_fusion=False)
    return row_stats


def _backward(x: Backward, settings: Settings) -> Qkv:
    return attend_backward(*x, settings)


prepare_quantize, prepare_forward, prepare_backward = as_is(quantize), as_is(attend), as_is(_backward)
