"""The oracle, which shares no code with the routes. It computes in float64."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def draft_attention(
    q: Tensor,
    ring: Tensor,
    positions: Tensor,
    slots: Tensor,
    lo: Tensor,
    last: Tensor,
    block: Tensor,
    sinks: Tensor,
    *,
    scale: float | None = None,
) -> Tensor:
    """The online softmax, one request at a time. Only the weights and the result are rounded, both to q's dtype."""
    out = q.new_empty(q.shape)
    for row, (slot, first, final) in enumerate(zip(slots.tolist(), lo.tolist(), last.tolist(), strict=True)):
        held = positions[slot].tolist()[: final + 1]
        keys = torch.cat([ring[slot, : len(held)], block[row]]).double()
        shown = [max(first, 0) <= position <= final for position in held] + [True] * q.shape[1]
        queries = q[row].double()
        row_max = queries.new_full((*q.shape[1:3], 1), -math.inf)
        row_sum, acc = torch.zeros_like(row_max), torch.zeros_like(queries)
        for start in range(0, len(keys), 64):
            if visible := [place for place in range(start, min(start + 64, len(keys))) if shown[place]]:
                scores = queries @ keys[visible].T * (q.shape[3] ** -0.5 if scale is None else scale)
                new_max = torch.maximum(row_max, scores.amax(2, keepdim=True))
                p = torch.exp(scores - new_max)
                row_sum = row_sum * torch.exp(row_max - new_max) + p.sum(2, keepdim=True)
                acc = acc * torch.exp(row_max - new_max) + p.to(q.dtype).double() @ keys[visible]
                row_max = new_max
        out[row] = acc / (row_sum + torch.exp(sinks.double()[:, None] - row_max))
    return out


def markov_logits(base: Tensor, prev: Tensor, embed: Tensor, weight: Tensor) -> Tensor:
    """Rounded once, to base's dtype."""
    return (base.double() + embed[prev].double() @ weight.double().T).to(base.dtype)
