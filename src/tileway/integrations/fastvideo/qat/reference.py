"""The definition of the general steps, in plain PyTorch. They take q, k and v as they are, rounded or not."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from tileway.integrations.fastvideo.qat.options import BY_ROW, PLAIN, SIDE, UNROUNDED
from tileway.ops.library import without_autocast
from tileway.ops.operands import wide
from tileway.ops.qat.interface import Attended, Settings
from tileway.ops.qat.reference import E2M1_MAX, E4M3_MAX, by_token, chunked_scores, quantize

__all__ = ["attend", "attend_backward", "quantize", "scaled_quantize"]

LEAST_AMAX = 1e-8  # keeps the gain of a box of zeros finite


def scaled_quantize(x: Tensor, rows: int, columns: int) -> Tensor:
    """Applies `fq` in fp32, with each box of the last two axes scaled so that its largest value is NVFP4's largest."""
    height, width = x.shape[-2:]
    padded = pad(x.float(), (0, -width % columns, 0, -height % rows))
    boxes = padded.reshape(*x.shape[:-2], -1, rows, padded.shape[-1] // columns, columns)
    amax = boxes.abs().amax((-3, -1), keepdim=True).clamp(min=LEAST_AMAX)
    gains = torch.full_like(amax, E2M1_MAX * E4M3_MAX) / amax
    return (quantize(boxes * gains) / gains).reshape(padded.shape)[..., :height, :width]


@without_autocast
def attend(qkv: Sequence[Tensor], settings: Settings, rounding: int) -> Attended:
    q, k, v = map(_by_head, qkv)
    out, high_precision = torch.empty_like(q), torch.empty_like(q)
    lse, row_max = q.new_empty(q.shape[:3]), q.new_empty(q.shape[:3])
    keys = k.shape[2]
    tile = settings.kv_tile
    for rows, scores in chunked_scores(q, k, settings, least=SIDE, multiple=SIDE):
        # Each weight is rounded against the running maximum at its own tile of keys.
        tile_max = torch.unflatten(pad(scores, (0, -keys % tile), value=-math.inf), -1, (-1, tile)).amax(-1)
        running_max = tile_max.cummax(-1).values.repeat_interleave(tile, -1)[..., :keys]
        row_lse = scores.logsumexp(-1, keepdim=True)
        out[:, :, rows] = _rounded((scores - running_max).exp(), rounding) * (running_max - row_lse).exp() @ v
        high_precision[:, :, rows] = (scores - row_lse).exp() @ v
        lse[:, :, rows] = row_lse[..., 0]
        row_max[:, :, rows] = running_max[..., -1]
    out, high_precision = (by_token(x, qkv[0].dtype) for x in (out, high_precision))
    return Attended(out, high_precision, by_token(lse, torch.float32), by_token(row_max, torch.float32))


@without_autocast
def attend_backward(
    d_out: Tensor,
    qkv: Sequence[Tensor],
    high_precision: Tensor,
    lse: Tensor,
    row_max: Tensor,
    settings: Settings,
    rounding: int,
) -> tuple[Tensor, ...]:
    """Nothing is recomputed: the flags may pair these operands with the statistics and the output of others."""
    q, k, v, d_out, high_precision = map(_by_head, (*qkv, d_out, high_precision))
    row_lse, unit_score = (x.mT[..., None].to(q.dtype) for x in (lse, row_max if settings.dv == "row_max" else lse))
    delta = (d_out * high_precision).sum(-1, keepdim=True)
    gain = (row_lse - unit_score).exp()  # dv multiplies a weight by this before it rounds it
    dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for rows, scores in chunked_scores(q, k, settings, least=SIDE, multiple=SIDE):
        weights = (scores - row_lse[:, :, rows]).exp()
        d_scores = settings.scale * weights * (d_out[:, :, rows] @ v.mT - delta[:, :, rows])
        dq[:, :, rows] = d_scores @ k
        dk += d_scores.mT @ q[:, :, rows]
        dv += (_rounded(weights * gain[:, :, rows], rounding) / gain[:, :, rows]).mT @ d_out[:, :, rows]
    return tuple(by_token(x, qkv[0].dtype) for x in (dq, dk, dv))


def _rounded(weights: Tensor, rounding: int) -> Tensor:
    if rounding in (UNROUNDED, PLAIN):
        return quantize(weights) if rounding == PLAIN else weights
    return scaled_quantize(weights, 1 if rounding == BY_ROW else SIDE, SIDE).to(weights.dtype)


def _by_head(x: Tensor) -> Tensor:
    return x.transpose(1, 2).to(wide(x.dtype))
