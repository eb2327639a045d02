"""The oracle: dense and sparse attention in the plainest PyTorch, sharing no code with the routes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tileway.measure.families.vsa import oracle


def attention(q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, key_mask: Tensor | None = None) -> Tensor:
    """`tileway.attention`, in the dtype of the inputs."""
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], dim=2) for x in (k, v))
    if key_mask is None:
        key_mask = k.new_ones(1, k.shape[1], dtype=torch.bool)
    return oracle.attention(q, k, v, key_mask[:, None, None], scale)[0]


def sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, blocks: Sequence[Tensor], *, scale: float | None = None
) -> Tensor:
    """`tileway.attention` with `sparsity`, given its `Blocks`, in the dtype of the inputs.

    The blocks say all that `key_mask`, `prefix` and `suffix` did. To judge some queries alone, index `q` and
    `blocks.query` alike. Memory is that of queries × keys.
    """
    query_block, key_block, mask = (x.to(q.device) for x in blocks)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    k, v, key_block = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v, key_block))
    exists = key_block >= 0
    k, v = k.where(exists[..., None], 0), v.where(exists[..., None], 0)

    # One summary for each key block. A hidden key adds zeros to block 0.
    key_block = key_block.long().clamp(min=0)
    sizes = _block_sums(exists[..., None], key_block, mask.shape[3])
    k_mean, v_mean = ((_block_sums(x, key_block, mask.shape[3]) / sizes.clamp(min=1)).to(x.dtype) for x in (k, v))

    taken = mask.take_along_dim(query_block.long()[..., None], dim=2)
    is_exact = taken.take_along_dim(key_block[:, :, None], dim=3) & exists[:, :, None]
    visible = torch.cat([is_exact, ~taken & (sizes.mT > 0)], dim=3)
    q = q * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = torch.cat([q @ k.mT, q @ k_mean.mT + sizes.mT.log().to(q.dtype)], dim=3)
    weights = scores.masked_fill_(~visible, -math.inf).softmax(dim=3).masked_fill(~visible, 0)
    return (weights @ torch.cat([v, v_mean], dim=2)).transpose(1, 2)


def _block_sums(x: Tensor, block: Tensor, blocks: int) -> Tensor:
    """They are wide in any dtype, as the sums of `torch.mean` are."""
    sums = x.new_zeros((*x.shape[:2], blocks, x.shape[3]), dtype=torch.float64)
    return sums.scatter_add_(2, block[..., None].expand_as(x), x.double())
