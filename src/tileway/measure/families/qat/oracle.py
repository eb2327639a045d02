"""The oracle, which shares no code with the routes. It computes in the inputs' dtype, and in float64 is the truth.

It holds all scores at once, rounds by looking up tables, walks the key tiles one by one, and leaves the gradients
to autograd.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

# The formats' values by code, so that an even index is an even mantissa.
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
E4M3 = tuple(code / 512 if code < 8 else (8 + code % 8) * 2.0 ** (code // 8 - 10) for code in range(127))


def nvfp4_fake_quantize(x: Tensor) -> Tensor:
    """fq(x). A quotient that is rounded from float64 to fp32 is the correctly rounded one."""
    values = x.detach().float()
    groups = torch.cat([values, values.new_zeros(*x.shape[:-1], -x.shape[-1] % 16)], -1).unfold(-1, 16, 16)
    scales = _nearest((groups.abs().amax(-1, keepdim=True).double() / 6).float(), E4M3)
    sizes = scales * _nearest(groups.abs() * (1 / scales.double()).float(), E2M1)
    sizes = sizes.masked_fill(scales == 0, 0).flatten(-2)[..., : x.shape[-1]]
    return _with_gradient_of(x, torch.where(values.signbit(), -sizes, sizes).to(x.dtype))


def qat_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    kv_tile: int = 128,
    dv: str = "row_max",
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """The output, and with `return_lse` also `lse`."""
    q, k, v = (nvfp4_fake_quantize(x).transpose(1, 2) for x in (q, k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores[0, 0], dtype=torch.bool).triu(1), -math.inf)
    out, row_max, row_sum = _online_softmax(scores.detach(), v.detach(), kv_tile)
    if scores.requires_grad or v.requires_grad:
        weights = scores.softmax(-1)
        by_row_max = dv == "row_max"
        rounded = (
            nvfp4_fake_quantize((scores - row_max).exp()) / row_sum if by_row_max else nvfp4_fake_quantize(weights)
        )
        out = _with_gradient_of(weights @ v.detach() + rounded.detach() @ v, out)
    lse = (row_max + row_sum.log())[..., 0].mT.float()
    return (out.transpose(1, 2), lse) if return_lse else out.transpose(1, 2)


def _online_softmax(scores: Tensor, v: Tensor, kv_tile: int) -> tuple[Tensor, Tensor, Tensor]:
    """The output, each row's maximum, and its softmax denominator."""
    row_max, row_sum = torch.full_like(scores[..., :1], -math.inf), torch.zeros_like(scores[..., :1])
    out = v.new_zeros(*scores.shape[:3], v.shape[3])
    for tile, values in zip(torch.split(scores, kv_tile, -1), torch.split(v, kv_tile, -2), strict=True):
        before, row_max = row_max, row_max.maximum(tile.amax(-1, keepdim=True))
        decay, weights = (before - row_max).exp(), (tile - row_max).exp()
        row_sum = row_sum * decay + weights.sum(-1, keepdim=True)
        out = out * decay + nvfp4_fake_quantize(weights) @ values
    return out / row_sum, row_max, row_sum


def _nearest(x: Tensor, table: tuple[float, ...]) -> Tensor:
    """The table's nearest value, ties to the even code. NaN stays."""
    levels = x.new_tensor(table)
    edges = (levels[1:] + levels[:-1]) / 2
    down, up = (torch.bucketize(x.contiguous(), edges, right=right) for right in (False, True))
    return levels[torch.where(down % 2 == 0, down, up)].masked_fill(x.isnan(), math.nan)


def _with_gradient_of(surrogate: Tensor, value: Tensor) -> Tensor:
    result = surrogate.clone()
    result.detach().copy_(value)  # Autograd does not see the write.
    return result
