"""The means of blocks, and the choice among them."""

from __future__ import annotations

import torch
from torch import Tensor

from tileway.integrations.fastvideo import sparse
from tileway.ops import validate
from tileway.ops.operands import wide
from tileway.ops.vsa import arguments, stages


def fused_block_mean(x: Tensor, variable_block_sizes: Tensor, block_elements: int) -> Tensor:
    """`[B, H, N·block, D]` to `[B, H, N, D]`: the sum of all rows of a block, padding included, over its size."""
    return block_means(x, variable_block_sizes, block_elements, 2)


def block_means(x: Tensor, sizes: Tensor, block: int, seq_dim: int) -> Tensor:
    """`fused_block_mean` with tokens along `seq_dim`. The result is contiguous `[B, H, N, D]` either way.

    Only PyTorch's own sum adds in the order that FastVideo's replays do. On a GPU it reads `x` once, with no fp32 copy.
    """
    tokens, block = sparse.by_token("x", x, seq_dim).shape[1], validate.integer("block_elements", block, least=1)
    if validate.tensor("variable_block_sizes", sizes, validate.INDICES, x.device).numel() * block != tokens:
        raise ValueError(
            f"variable_block_sizes must hold one size for each block of {block} in {tokens} tokens, got {sizes.numel()}"
        )
    blocks = torch.unflatten(x, seq_dim, (sizes.numel(), block))
    sums = blocks.sum(seq_dim + 1, dtype=wide(x.dtype))
    by_head = sums if seq_dim == 2 else sums.transpose(1, 2)
    return (by_head / sizes.clamp(min=1).reshape(-1, 1)).to(x.dtype).contiguous()


def fused_topk_mask(scores: Tensor, topk: int) -> Tensor:
    """`tileway.topk_mask`."""
    mask: Tensor = stages.topk_mask(*arguments.topk_mask(scores, topk), sparse.routes())
    return mask
