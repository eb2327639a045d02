"""The general steps of `reference.py` as Triton launches. They are not tuned: no model trains with these flags."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tileway.integrations.fastvideo.qat.options import SIDE
from tileway.kernels_triton.common.launch import cdiv, strided
from tileway.kernels_triton.qat.general import qat_general_dkdv, qat_general_forward
from tileway.kernels_triton.qat.qat_schedules import Tile
from tileway.ops.operands import readable
from tileway.ops.qat import triton as tuned
from tileway.ops.qat.interface import Attended, Settings


def attend(qkv: Sequence[Tensor], settings: Settings, rounding: int) -> Attended:
    q = qkv[0]
    out, high_precision = (q.new_empty(q.shape) for _ in range(2))
    lse, row_max = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))
    operands = strided(out), strided(high_precision), lse, row_max, rounding
    tile = Tile(SIDE, settings.kv_tile, warps=4, stages=1)
    tuned.by_blocks(qat_general_forward, tile, cdiv(q.shape[1], SIDE), _by_heads(qkv), operands, settings)
    return Attended(out, high_precision, lse, row_max)


def attend_backward(
    d_out: Tensor,
    qkv: Sequence[Tensor],
    high_precision: Tensor,
    lse: Tensor,
    row_max: Tensor,
    settings: Settings,
    rounding: int,
) -> tuple[Tensor, ...]:
    """dq does not depend on the rounding, so the tuned kernel computes it."""
    rows = _by_heads(qkv)
    dq_tile, _ = tuned.backward_tiles(d_out.device, d_out.shape[3], wide=False)
    dq, shared = tuned.query_gradient(d_out, rows, high_precision, lse, row_max, settings, dq_tile)

    dk, dv = (x.new_empty(x.shape) for x in qkv[1:])
    operands = *shared, strided(dk), strided(dv), rounding
    tile = Tile(SIDE, SIDE, warps=4, stages=1)
    tuned.by_blocks(qat_general_dkdv, tile, cdiv(dk.shape[1], SIDE), rows, operands, settings)
    return dq, dk, dv


def _by_heads(qkv: Sequence[Tensor]) -> list[Tensor]:
    """Lays q, k and v out as `tuned.by_blocks` takes them. Rounded operands already have that layout."""
    return [readable(x.transpose(1, 2).contiguous()) for x in qkv]
