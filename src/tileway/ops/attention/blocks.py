"""`Blocks`: a route's choice, in the caller's own token order."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tileway.ops.attention.interface import BLOCK, Choice


class Blocks(NamedTuple):
    """How a sparse call of `attention` grouped its tokens, and which blocks met exactly.

    Attributes:
        query: int32 `[batch, heads, queries]`: each query's block.
        key: int32 `[batch, kv_heads, keys]`: each key's block, or -1 if it is hidden.
        mask: Bool `[batch, heads, query blocks, key blocks]`: true for exact attention, and false for a summary.
    """

    query: Tensor
    key: Tensor
    mask: Tensor


def of_choice(choice: Choice, queries: int, keys: int) -> Blocks:
    """Its tensors are contiguous."""
    return Blocks(
        _block_of_token(choice.queries, queries), _block_of_token(choice.keys, keys), choice.mask.contiguous()
    )


def _block_of_token(slots: Tensor, tokens: int) -> Tensor:
    block_of_slot = torch.arange(slots.shape[2], dtype=torch.int32, device=slots.device) // BLOCK
    # The empty slots all write to one more column in front, which is dropped.
    blocks = slots.new_full((*slots.shape[:2], 1 + tokens), -1)
    blocks.scatter_(2, slots.long() + 1, block_of_slot.expand_as(slots))
    return blocks[..., 1:].clone(memory_format=torch.contiguous_format)
