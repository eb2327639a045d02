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

CHUNK = 1 << 22  # the most scores held at once, so that memory stays linear in tokens
E2M1_MAX, E4M3_MAX = 6.0, 448.0


def quantize(x: Tensor) -> Tensor:
    """Returns fq(x), which is fp32 arithmetic for every dtype."""
    groups = _split(x.float(), GROUP, 0.0)
    amax = groups.abs().amax(-1, keepdim=True)
    # CUDA would turn a division by a Python number into a multiplication by its reciprocal.
    scale = (amax / torch.full_like(amax, E2M1_MAX)).clamp(max=E4M3_MAX).to(torch.float8_e4m3fn).float()
    size = (groups.abs() * scale.reciprocal().masked_fill(scale == 0, 0)).clamp(max=E2M1_MAX)
    step = 0.5 + 0.5 * (size >= 2) + (size >= 4)  # the gap between neighbouring values of E2M1
    rounded = (scale * step * (size / step).round()).copysign(groups)
    return _contiguous_copy(rounded.flatten(-2)[..., : x.shape[-1]], x.dtype)


@without_autocast
def attend(qkv: Sequence[Tensor], settings: Settings, trains: bool) -> Attended:
    """Takes all key tiles of a row at once: the online softmax's running maximum is a cumulative one."""
    q, k, v = (_by_head(quantize(x)) for x in qkv)
    out = torch.empty_like(q)
    high_precision = torch.empty_like(q) if trains else None
    lse, row_max = q.new_empty(q.shape[:3]), q.new_empty(q.shape[:3])
    for rows, scores in chunked_scores(q, k, settings):
        tiles = _split(scores, settings.kv_tile, -math.inf)
        running_max = tiles.amax(-1, keepdim=True).cummax(-2).values
        final_max = running_max[..., -1, :]
        weights = (scores - final_max).exp()
        row_sum = weights.sum(-1, keepdim=True)

        # Each weight is quantised against the running maximum at its own tile, and then rescaled to the final one.
        rounded = quantize((tiles - running_max).exp()) * (running_max - final_max[..., None]).exp()
        out[:, :, rows] = rounded.flatten(-2)[..., : k.shape[2]] @ v / row_sum
        if high_precision is not None:
            high_precision[:, :, rows] = weights @ v / row_sum
        lse[:, :, rows] = (final_max + row_sum.log())[..., 0]
        row_max[:, :, rows] = final_max[..., 0]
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
    """Gradients pass straight through `fq`. The kernels reuse O' and the statistics; the definition recomputes them."""
    q, k, v = (_by_head(quantize(x)) for x in qkv)
    d_out = _by_head(d_out)
    dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for rows, scores in chunked_scores(q, k, settings):
        unnormalised = (scores - scores.amax(-1, keepdim=True)).exp()
        row_sum = unnormalised.sum(-1, keepdim=True)
        weights = unnormalised / row_sum
        rounded = quantize(unnormalised) / row_sum if settings.dv == "row_max" else quantize(weights)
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
    """Yields chunks of query rows with their scores, which are -inf for masked keys.

    A chunk has at least `least` rows, and a multiple of `multiple`.
    """
    step = max(CHUNK // k.shape[:3].numel() // multiple * multiple, least)
    positions = torch.arange(k.shape[2], device=k.device)
    for start in range(0, q.shape[2], step):
        rows = slice(start, start + step)
        scores = settings.scale * (q[:, :, rows] @ k.mT)
        yield rows, scores.masked_fill(positions > positions[rows, None], -math.inf) if settings.causal else scores


def _split(x: Tensor, size: int, filler: float) -> Tensor:
    """Cuts the last axis into pieces of `size`, and pads the last piece with `filler`."""
    return torch.unflatten(torch.nn.functional.pad(x, (0, -x.shape[-1] % size), value=filler), -1, (-1, size))


def _by_head(x: Tensor) -> Tensor:
    return _contiguous_copy(x.transpose(1, 2), wide(x.dtype))


def by_token(x: Tensor, dtype: torch.dtype) -> Tensor:
    return _contiguous_copy(x.transpose(1, 2), dtype)


def _contiguous_copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype, memory_format=torch.contiguous_format, copy=True)


def _backward(x: Backward, settings: Settings) -> Qkv:
    return attend_backward(*x, settings)


prepare_quantize, prepare_forward, prepare_backward = as_is(quantize), as_is(attend), as_is(_backward)
