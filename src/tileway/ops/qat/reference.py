"""The definition of each step, in plain PyTorch. Arithmetic is fp32 (fp64 for fp64), rounded once at the end."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from tileway.ops.library import without_autocast
from tileway.ops.operands import wide
from tileway.ops.plans import as_is
from tileway.ops.qat.interface import GROUP, Attended, Backward, Qkv, Settings

CHUNK = 1 << 22  # scores held at once, so that memory stays linear in tokens
E2M1_MAX, E4M3_MAX = 6.0, 448.0


def quantize(x: Tensor) -> Tensor:
    """fq(x), which is fp32 arithmetic for every dtype."""
    groups = _split(x.float(), GROUP, 0.0)
    peak = groups.abs().amax(-1, keepdim=True)
    # CUDA would turn a division by a Python number into a multiplication by its reciprocal.
    scale = (peak / torch.full_like(peak, E2M1_MAX)).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn).float()
    size = (groups.abs() * scale.reciprocal().masked_fill(scale == 0, 0)).clamp(max=E2M1_MAX)
    step = 0.5 + 0.5 * (size >= 2) + (size >= 4)  # between neighbouring values of E2M1
    rounded = (scale * step * (size / step).round()).copysign(groups)
    return _as(rounded.flatten(-2)[..., : x.shape[-1]], x.dtype)


@without_autocast
def attend(qkv: Sequence[Tensor], settings: Settings, trains: bool) -> Attended:
    """All key tiles of a row at once: the running maximum is a cumulative one."""
    q, k, v = (_by_head(quantize(x)) for x in qkv)
    out, high_precision = torch.empty_like(q), torch.empty_like(q) if trains else None
    lse, row_max = q.new_empty(q.shape[:3]), q.new_empty(q.shape[:3])
    for rows, scores in chunked_scores(q, k, settings):
        tiles = _split(scores, settings.kv_tile, -math.inf)
        running = tiles.amax(-1, keepdim=True).cummax(-2).values
        final = running[..., -1, :]
        weights = (scores - final).exp()
        total = weights.sum(-1, keepdim=True)
        rounded = quantize((tiles - running).exp()) * (running - final[..., None]).exp()
        out[:, :, rows] = rounded.flatten(-2)[..., : k.shape[2]] @ v / total
        if high_precision is not None:
            high_precision[:, :, rows] = weights @ v / total
        lse[:, :, rows], row_max[:, :, rows] = (final + total.log())[..., 0], final[..., 0]
    return Attended(
        by_token(out, qkv[0].dtype),
        None if high_precision is None else by_token(high_precision, qkv[0].dtype),
        by_token(lse, torch.float32),
        by_token(row_max, torch.float32),
    )


@without_autocast
def attend_backward(
    d_out: Tensor, qkv: Sequence[Tensor], high_precision: Tensor, lse: Tensor, row_max: Tensor, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, dk and dv, straight through. The kernels reuse O' and the statistics; the definition recomputes them."""
    (q, k, v), d_out = (_by_head(quantize(x)) for x in qkv), _by_head(d_out)
    dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for rows, scores in chunked_scores(q, k, settings):
        unnormalised = (scores - scores.amax(-1, keepdim=True)).exp()
        total = unnormalised.sum(-1, keepdim=True)
        weights = unnormalised / total
        rounded = quantize(unnormalised) / total if settings.dv == "row_max" else quantize(weights)
        d_weights = d_out[:, :, rows] @ v.mT
        d_scores = settings.scale * weights * (d_weights - (weights * d_weights).sum(-1, keepdim=True))
        dq[:, :, rows] = d_scores @ k
        dk += d_scores.mT @ q[:, :, rows]
        dv += rounded.mT @ d_out[:, :, rows]
    dq, dk, dv = (by_token(grad, qkv[0].dtype) for grad in (dq, dk, dv))
    return dq, dk, dv


def chunked_scores(
    q: Tensor, k: Tensor, settings: Settings, *, least: int = 64, multiple: int = 1
) -> Iterator[tuple[slice, Tensor]]:
    """Chunks of query rows with their scores, which are -inf for hidden keys. The keywords bound a chunk's rows."""
    step = max(CHUNK // k.shape[:3].numel() // multiple * multiple, least)
    places = torch.arange(k.shape[2], device=k.device)
    for start in range(0, q.shape[2], step):
        rows = slice(start, start + step)
        scores = settings.scale * (q[:, :, rows] @ k.mT)
        yield rows, scores.masked_fill(places > places[rows, None], -math.inf) if settings.causal else scores


def _split(x: Tensor, size: int, filler: float) -> Tensor:
    """The last axis in pieces of `size`, the last of them filled up."""
    return torch.unflatten(torch.nn.functional.pad(x, (0, -x.shape[-1] % size), value=filler), -1, (-1, size))


def _by_head(x: Tensor) -> Tensor:
    return _as(x.transpose(1, 2), wide(x.dtype))


def by_token(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _as(x.transpose(1, 2), dtype)


def _as(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _backward(x: Backward, settings: Settings) -> Qkv:
    return attend_backward(*x, settings)


prepare_quantize, prepare_forward, prepare_backward = as_is(quantize), as_is(attend), as_is(_backward)
