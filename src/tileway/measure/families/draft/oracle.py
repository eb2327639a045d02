"""The same arithmetic in float64, sharing no code with the routes: the truth of the tests."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def draft_attention(
    q: Tensor, ring: Tensor, positions: Tensor, slots: Tensor, lo: Tensor, last: Tensor, block: Tensor, sinks: Tensor,
    *, scale: float | None = None,
) -> Tensor:  # fmt: skip
    """The recurrence, a request at a time. Only the weights and the result are rounded, both to q's dtype."""
    out = q.new_empty(q.shape)
    for row, (slot, first, final) in enumerate(zip(slots.tolist(), lo.tolist(), last.tolist(), strict=True)):
        held = positions[slot].tolist()[: final + 1]
        keys = torch.cat([ring[slot, : len(held)], block[row]]).double()
        shown = [max(first, 0) <= position <= final for position in held] + [True] * q.shape[1]
        queries = q[row].double()
        m = queries.new_full((*q.shape[1:3], 1), -math.inf)
        denominator, numerator = torch.zeros_like(m), torch.zeros_like(queries)
        for start in range(0, len(keys), 64):
            if visible := [place for place in range(start, min(start + 64, len(keys))) if shown[place]]:
                scores = queries @ keys[visible].T * (q.shape[3] ** -0.5 if scale is None else scale)
                new_m = torch.maximum(m, scores.amax(2, keepdim=True))
                p = torch.exp(scores - new_m)
                denominator = denominator * torch.exp(m - new_m) + p.sum(2, keepdim=True)
                numerator = numerator * torch.exp(m - new_m) + p.to(q.dtype).double() @ keys[visible]
                m = new_m
        out[row] = numerator / (denominator + torch.exp(sinks.double()[:, None] - m))
    return out


def markov_logits(base: Tensor, prev: Tensor, embed: Tensor, weight: Tensor) -> Tensor:
    """Rounded once, to base's dtype."""
    return (base.double() + embed[prev].double() @ weight.double().T).to(base.dtype)
