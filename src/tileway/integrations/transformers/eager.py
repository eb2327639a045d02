"""Attention with every score in memory, since SDPA takes neither sinks nor a softcap, and returns no weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from tileway.ops import validate
from tileway.ops.operands import wide


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    dropout: float,
    scale: float | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """The result and its weights. Without a mask, `is_causal` aligns the first query with the first key, as in SDPA."""
    q, k, v = validate.under_autocast(q, k, v)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = _products(q, k) * validate.scale(scale, q)
    if (softcap := options.get("softcap")) is not None:
        scores = (scores / softcap).tanh() * softcap
    if (bias := options.get("position_bias")) is not None:
        scores = scores + bias
    if mask is None and is_causal and q.shape[2] > 1:
        mask = q.new_ones(scores.shape[2:], dtype=torch.bool).tril()
    if mask is not None and mask.dtype != torch.bool:
        # The least fp16 is too small to hide a large score.
        scores, mask = scores + mask, (mask > torch.finfo(mask.dtype).min if mask.dtype == torch.float16 else None)
    if mask is not None:  # The fill is not -inf, since a query that is padding sees no key.
        scores = scores.where(mask, torch.finfo(scores.dtype).min)
    if (sinks := options.get("s_aux")) is not None:
        scores = torch.cat([scores, sinks.reshape(-1, 1, 1).expand(*scores.shape[:3], 1)], dim=3)
    weights = scores.softmax(3, dtype=wide(scores.dtype))[..., : k.shape[2]]
    weights = nn.functional.dropout(weights.to(v.dtype), dropout)
    return (weights @ v).transpose(1, 2).contiguous(), weights


def _products(q: Tensor, k: Tensor) -> Tensor:
    """q·k, in fp32 for fp16 operands: their products overflow fp16 long before they do."""
    if q.dtype != torch.float16:
        return q @ k.mT
    with torch.autocast(q.device.type, enabled=False):
        return q.float() @ k.float().mT
