"""What the benchmarks of this family are timed against: chains of PyTorch's own kernels."""

from __future__ import annotations

import torch
from torch import Tensor

from tileway.measure.cases import Peer


def _gathered(q: Tensor, ring: Tensor, slots: Tensor, block: Tensor, sinks: Tensor, **_: Tensor) -> dict[str, Tensor]:
    """The benchmarks' rings are full and wholly visible, so the chain needs no mask."""
    sinks = sinks.to(q.dtype).repeat(*q.shape[:2])[..., None]
    return {"q": q, "keys": torch.cat([ring[slots], block], 1), "sinks": sinks}


def _attention(q: Tensor, keys: Tensor, sinks: Tensor) -> Tensor:
    scores = q.flatten(1, 2) @ keys.mT * q.shape[3] ** -0.5
    weights = torch.cat([scores, sinks], 2).softmax(2)[..., :-1]
    out: Tensor = (weights @ keys).view(q.shape)
    return out


def _markov_fp32(base: Tensor, prev: Tensor, embed: Tensor, weight: Tensor) -> Tensor:
    return base + embed[prev].float() @ weight.float().T


def _markov_bf16(base: Tensor, prev: Tensor, embed: Tensor, weight: Tensor) -> Tensor:
    """It rounds the sum to bf16, which changes which tokens are accepted."""
    return base + embed[prev] @ weight.T


ATTENTION_CHAIN = Peer("PyTorch bf16 chain", _attention, arrange=_gathered)
MARKOV_FP32 = Peer("PyTorch fp32 chain", _markov_fp32)
MARKOV_BF16 = Peer("PyTorch bf16 chain", _markov_bf16)
