"""The definition of sparse attention in plain PyTorch. Arithmetic is fp32 (fp64 for fp64), rounded once."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tileway.ops.attention import grouping, ranking
from tileway.ops.attention.interface import BLOCK, Choice, Operands, Sparsity
from tileway.ops.block_sparse.reference import chunks
from tileway.ops.library import without_autocast
from tileway.ops.operands import wide
from tileway.ops.plans import as_is


@without_autocast
def sparse(x: Operands, sparsity: Sparsity) -> tuple[Tensor, Choice | None]:
    # Group by content.
    queries, keys = grouping.regroup(x, sparsity)
    summaries, dtype = ranking.summaries(x, keys), wide(x.q.dtype)

    # The softmax runs over every slot's key, and then every block's summary. A bias of -inf marks what does not exist.
    q = grouping.rows(x.q, queries).to(dtype)
    k = torch.cat([grouping.rows(x.k, keys).to(dtype), summaries.k], dim=2)
    v = torch.cat([grouping.rows(x.v, keys).to(dtype), summaries.v], dim=2)
    bias = torch.cat([(keys >= 0).to(dtype).log(), summaries.log_size], dim=2)
    k, v, bias = (each.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for each in (k, v, bias[:, :, None]))

    # A query sees the keys of the blocks that its own block takes, and the summaries of the others.
    out, masks = torch.empty_like(q), []
    for chosen in ranking.rankings(x.q, queries, summaries, sparsity):
        mask, slots = chosen.mask(), torch.arange(chosen.order.shape[2] * BLOCK, device=q.device)
        for run in chunks(len(slots), k.shape[:3].numel()):
            taken, rows = mask[:, :, slots[run] // BLOCK], chosen.blocks.start * BLOCK + slots[run]
            is_seen = torch.cat([taken.repeat_interleave(BLOCK, dim=3), ~taken], dim=3) & ~bias.isneginf()
            scores = (sparsity.scale * (q[:, :, rows] @ k.mT) + bias).where(is_seen, -math.inf)
            out[:, :, rows] = scores.softmax(3).where(is_seen, 0) @ v
        if sparsity.returns_choice:
            masks.append(mask)

    choice = Choice(queries, keys, torch.cat(masks, dim=2)) if sparsity.returns_choice else None
    return _in_token_order(out.to(x.q.dtype), queries, sparsity.queries.tokens), choice


prepare_sparse = as_is(sparse)


def _in_token_order(x: Tensor, slots: Tensor, tokens: int) -> Tensor:
    """The inverse of `grouping.rows`, for slots that hold every token."""
    slot_of_token = slots.argsort(dim=2)[..., -tokens:]
    return x.take_along_dim(slot_of_token[..., None], dim=2).transpose(1, 2).contiguous()
