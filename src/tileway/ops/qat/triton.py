"""The `triton` route: each step of `reference.py` as launches of the kernels in `kernels_triton`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileway.kernels_triton.common.launch import launch, strided
from tileway.kernels_triton.qat import nvfp4_quantize, qat_dkdv, qat_dq, qat_forward, qat_notes, qat_schedules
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
    groups = batch * tokens * heads * -(-dim // GROUP)
    aligned = dim % GROUP == 0 and copy_reason(rows) is None
    operands = rows, out, groups, tokens, heads, dim, *rows.stride(), aligned
    launch(nvfp4_quantize.nvfp4_quantize, x.device, -(-groups // nvfp4_quantize.GROUPS.value), *operands)
    return out


def attend(qkv: Sequence[Tensor], settings: Settings, trains: bool, long: bool = False) -> Attended:
    """`long` masks only the last tile of keys, so the call must not be causal."""
    q, quantized = qkv[0], _by_heads(qkv)
    if settings.scale < 0:
        quantized[0].neg_()
    (batch, tokens, heads, dim), major = q.shape, major_of(q.device)
    out, high_precision = q.new_empty(q.shape), q.new_empty(q.shape) if trains else None
    lse, row_max = (q.new_empty(batch, tokens, heads, dtype=torch.float32) for _ in range(2))
    tile, lanes = qat_schedules.forward(major, dim, settings.kv_tile), qat_schedules.lanes(major, settings.kv_tile)
    blocks = -(-tokens // tile.queries) * -(-dim // qat_forward.WIDTH.value)
    results = strided(out), None if high_precision is None else strided(high_precision), lse, row_max
    by_blocks(qat_forward.qat_forward, tile, blocks, quantized, results, settings, LANES=lanes, LONG=long)
    return Attended(out, high_precision, lse, row_max)


def attend_backward(
    d_out: Tensor, qkv: Sequence[Tensor], high_precision: Tensor, lse: Tensor, row_max: Tensor, settings: Settings,
    tiles: tuple[Tile, Tile] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """`tiles` replaces the choice of `backward_tiles`."""
    quantized, (_, q_tokens, _, dim), k_tokens = _by_heads(qkv), d_out.shape, qkv[1].shape[1]
    wide = switches.wide_backward(q_tokens, k_tokens, dim, qkv[0].dtype, settings.causal)
    of_queries, tile = tiles or backward_tiles(d_out.device, dim, wide)
    dq, shared = query_gradient(d_out, quantized, high_precision, lse, row_max, settings, of_queries)
    dk, dv = (x.new_empty(x.shape) for x in qkv[1:])
    of_keys, axis = (*shared, strided(dk), strided(dv)), qat_schedules.key_axis(major_of(d_out.device))
    by_blocks(qat_dkdv.qat_dkdv, tile, -(-k_tokens // tile.keys), quantized, of_keys, settings, KEY_AXIS=axis)
    return dq, dk, dv


def backward_tiles(device: torch.device, dim: int, wide: bool) -> tuple[Tile, Tile]:
    """Those of the dq kernel and of the dk/dv kernel."""
    return qat_schedules.dq(major_of(device), dim, wide), qat_schedules.dkdv(major_of(device), dim, wide)


def query_gradient(
    d_out: Tensor,
    rows: Sequence[Tensor],
    high_precision: Tensor,
    lse: Tensor,
    row_max: Tensor,
    settings: Settings,
    tile: Tile,
) -> tuple[Tensor, tuple[object, ...]]:
    """dq, and the operands that a dk/dv kernel takes after `rows`: q, k and v as `_by_heads` lays them out."""
    d_out, dq = readable(d_out), rows[0].new_empty(d_out.shape)
    shared = strided(d_out), _notes(d_out, high_precision, lse, row_max if settings.dv == "row_max" else lse)
    by_blocks(qat_dq.qat_dq, tile, -(-dq.shape[1] // tile.queries), rows, (*shared, strided(dq)), settings)
    return dq, shared


def _by_heads(qkv: Sequence[Tensor]) -> list[Tensor]:
    """Quantised, in the layout of `kernels_triton/dense.py`."""
    return [quantize(x.transpose(1, 2)) for x in qkv]


def _notes(d_out: Tensor, high_precision: Tensor, lse: Tensor, unit: Tensor) -> Tensor:
    (batch, tokens, heads, dim), size = d_out.shape, qat_notes.QUERIES.value
    blocks = -(-tokens // size)
    notes = lse.new_empty(batch, heads, blocks, qat_notes.NOTES.value, size)
    operands = (
        strided(d_out),
        strided(readable(high_precision)),
        lse.contiguous(),
        unit.contiguous(),
        notes,
        heads,
        tokens,
        dim,
    )
    launch(qat_notes.qat_notes, notes.device, batch * heads * blocks, *operands, enable_fp_fusion=False)
    return notes


def by_blocks(
    kernel: Any, tile: Tile, blocks: int, qkv: Sequence[Tensor], operands: Sequence[object], settings: Settings,
    **constants: int,
) -> None:  # fmt: skip
    """Launch an attention kernel on the result of `_by_heads`, with `blocks` programs to a head.

    Left to fuse multiplications and additions, the compiler might choose differently beside a mask or in another tile.
    """
    batch, heads, q_tokens, dim = qkv[0].shape
    launch(
        kernel, qkv[0].device, batch * heads * blocks, *qkv, *operands,
        float(settings.scale), heads, q_tokens, qkv[1].shape[2], int(settings.causal),
        DIM=dim, QUERIES=tile.queries, KEYS=tile.keys, **constants,
        num_warps=tile.warps, num_stages=tile.stages, enable_fp_fusion=False,
    )  # fmt: skip


def _backward(x: Backward, settings: Settings) -> Qkv:
    return attend_backward(*x, settings)


prepare_quantize, prepare_forward, prepare_backward = as_is(quantize), as_is(attend), as_is(_backward)
