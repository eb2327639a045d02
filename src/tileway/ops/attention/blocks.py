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
    """It searches, since `scatter_` can sync under `torch.use_deterministic_algorithms`."""
    held, slot = slots.contiguous().sort(dim=2)
    token = torch.arange(tokens, dtype=torch.int32, device=slots.device).repeat(*slots.shape[:2], 1)
    place = torch.searchsorted(held, token).clamp_(max=slots.shape[2] - 1)
    return (slot.gather(2, place) // BLOCK).int().masked_fill_(held.gather(2, place) != token, -1)
