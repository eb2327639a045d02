"""The oracle: dense attention in the plainest PyTorch, sharing no code with the routes."""

from __future__ import annotations

import torch
from torch import Tensor

from tileway.measure.families.vsa import oracle


def attention(q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, key_mask: Tensor | None = None) -> Tensor:
    """`tileway.attention`, in the dtype of the inputs."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    if key_mask is None:
        key_mask = k.new_ones(1, k.shape[1], dtype=torch.bool)
    return oracle.attention(q, k, v, key_mask[:, None, None], scale)[0]
