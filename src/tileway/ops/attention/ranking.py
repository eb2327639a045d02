"""The summaries of the key blocks, and the order in which each query block prefers them. There is no host sync."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tileway.ops.attention import grouping
from tileway.ops.attention.interface import BLOCK, Operands, Sparsity
from tileway.ops.operands import wide


class Summaries(NamedTuple):
    """The one key that stands for each key block, in fp32 (fp64 for fp64)."""

    k: Tensor  # [B, Hkv, key blocks, D]: the mean, or zeros for an empty block
    v: Tensor
    log_size: Tensor  # [B, Hkv, key blocks]: ln n, which is -inf for an empty block


class Ranking(NamedTuple):
    """Of a run of query blocks, from block `first` on."""

    first: int
    order: Tensor  # contiguous int64 [B, Hq, query blocks, key blocks]: the key blocks, best first
    exact: int  # So many of them are attended to exactly, and the rest are summarised.

    def mask(self) -> Tensor:
        return self.order.new_zeros(self.order.shape, dtype=torch.bool).scatter_(3, self.order[..., : self.exact], True)


def summaries(x: Operands, keys: Tensor) -> Summaries:
    return Summaries(_means(x.k, keys), _means(x.v, keys), _sizes(keys).to(wide(x.k.dtype)).log())


def rankings(x: Operands, queries: Tensor, slots: Tensor, keys: Summaries, sparsity: Sparsity) -> Iterator[Ranking]:
    """Covers all query blocks, in runs whose scores and their sort take about half the memory of a 16-bit output."""
    means, step = _means(x.q, queries), 2 * x.q.shape[3]
    radii = (_means(x.k, slots, _square)[..., 0] - _square(keys.k)[..., 0]).clamp(min=0).sqrt()
    always, everything = sparsity.keys.exact_blocks, sparsity.keys.blocks
    for start, stop, exact in ((0, always, everything), (always, sparsity.queries.blocks, always + sparsity.taken)):
        for first in range(start, stop, step):
            yield Ranking(first, _order(means[:, :, first : min(first + step, stop)], keys, radii, sparsity), exact)


def _order(means: Tensor, keys: Summaries, radii: Tensor, sparsity: Sparsity) -> Tensor:
    """Prefix and suffix blocks come first and empty ones last. The others go as `REACH` says."""
    by_kv_head, log_size = means.reshape(*keys.k.shape[:2], -1, means.shape[3]), keys.log_size[:, :, None]
    scores = (by_kv_head @ keys.k.mT).mul_(sparsity.scale).add_(log_size)
    reaches = torch.linalg.vector_norm(by_kv_head, dim=3, keepdim=True) * sparsity.reach
    scores.addcmul_(reaches, radii[:, :, None])
    scores.nan_to_num_().masked_fill_(log_size.isneginf(), -math.inf)
    scores[..., : sparsity.keys.exact_blocks].fill_(math.inf)
    return scores.argsort(dim=3, descending=True, stable=True).view(*means.shape[:3], -1)


def _square(x: Tensor) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide(x.dtype))
    return norm.square()


def _means(x: Tensor, slots: Tensor, of_rows: Callable[[Tensor], Tensor] = Tensor.detach) -> Tensor:
    blocks = (of_rows(grouping.rows(x, slots[..., run])) for run in grouping.chunks(slots.shape[2]))
    sums = [torch.unflatten(each, 2, (-1, BLOCK)).sum(3, dtype=wide(x.dtype)) for each in blocks]
    return torch.cat(sums, dim=2) / _sizes(slots).clamp(min=1)[..., None]


def _sizes(slots: Tensor) -> Tensor:
    return torch.unflatten(slots >= 0, 2, (-1, BLOCK)).sum(3)
