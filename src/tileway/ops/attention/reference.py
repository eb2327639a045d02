"""The definition of sparse attention in plain PyTorch. Arithmetic is fp32 (fp64 for fp64), rounded once."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tileway.ops.attention import grouping, ranking
from tileway.ops.attention.interface import BLOCK, Choice, Operands, Result, Sparsity
from tileway.ops.attention.ranking import Summaries
from tileway.ops.library import without_autocast
from tileway.ops.operands import wide
from tileway.ops.plans import as_is

CHUNK = 1 << 22  # About so many scores are held at once, so that memory stays linear in tokens.


class _KeyBlocks(NamedTuple):
    k: Tensor  # [B, Hkv, key blocks, BLOCK, D]
    v: Tensor
    bias: Tensor  # [B, Hkv, key blocks, BLOCK]: 0, or -inf for an empty slot


@without_autocast
def sparse(x: Operands, sparsity: Sparsity) -> Result:
    # Group by content.
    queries, keys = grouping.regroup(x, sparsity)
    q, summaries = _blocks(x.q, queries), ranking.summaries(x, keys)
    bias = torch.unflatten(keys >= 0, 2, (-1, BLOCK)).to(q.dtype).log()
    key_blocks = _KeyBlocks(_blocks(x.k, keys), _blocks(x.v, keys), bias)

    # Choose and attend, for a few query blocks at a time.
    out, masks = torch.empty_like(q), []
    for chosen in ranking.rankings(x, queries, keys, summaries, sparsity):
        scores_per_block = q.shape[:2].numel() * BLOCK * (chosen.exact * BLOCK + sparsity.keys.blocks)
        step = max(CHUNK // scores_per_block, 1)
        for start in range(0, chosen.order.shape[2], step):
            order, first = chosen.order[:, :, start : start + step], chosen.first + start
            run, taken, skipped = slice(first, first + order.shape[2]), *order.tensor_split([chosen.exact], dim=3)
            out[:, :, run] = _attend(q[:, :, run], key_blocks, taken, summaries, skipped, sparsity.scale)
        if sparsity.returns_choice:
            masks.append(chosen.mask())

    choice = Choice(queries, keys, torch.cat(masks, dim=2)) if sparsity.returns_choice else None
    return _in_token_order(out.flatten(2, 3).to(x.q.dtype), queries, sparsity.queries.tokens), choice


prepare_sparse = as_is(sparse)


def _attend(q: Tensor, keys: _KeyBlocks, taken: Tensor, summaries: Summaries, skipped: Tensor, scale: float) -> Tensor:
    """One softmax over the keys of the blocks that are taken, and the summaries of those that are skipped."""
    k, v, bias = (
        torch.cat([_pick(of_keys, taken).flatten(3, 4), _pick(of_summaries, skipped)], dim=3)
        for of_keys, of_summaries in zip(keys, summaries, strict=True)
    )
    is_absent = bias.isneginf()[..., None, :]
    scores = (scale * (q @ k.mT) + bias[..., None, :]).masked_fill_(is_absent, -math.inf)
    return scores.softmax(4).masked_fill_(is_absent, 0) @ v


def _pick(x: Tensor, blocks: Tensor) -> Tensor:
    """Indexes `[B, Hkv, key blocks, …]` with `[B, Hq, query blocks, some]`. A query head reads its KV head."""
    batch, head = (torch.arange(length, device=x.device) for length in blocks.shape[:2])
    return x[batch[:, None, None, None], head[:, None, None] // (len(head) // x.shape[1]), blocks]


def _blocks(x: Tensor, slots: Tensor) -> Tensor:
    return torch.unflatten(grouping.rows(x, slots).to(wide(x.dtype)), 2, (-1, BLOCK))


def _in_token_order(x: Tensor, slots: Tensor, tokens: int) -> Tensor:
    """The inverse of `grouping.rows`, for slots that hold every token."""
    slot_of_token = slots.argsort(dim=2)[..., -tokens:]
    return grouping.gather(x, slot_of_token).transpose(1, 2).contiguous()
