"""A workload of `attention` with `sparsity`, on which each route is judged by the blocks that it chose."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

import tileway
from tileway.measure.accuracy import Deviation, against_truth
from tileway.measure.cases import Workload
from tileway.measure.families.attention import oracle

SAMPLED_ROWS = 256


def workload(
    inputs: Mapping[str, Tensor],
    sparsity: float,
    limit: float,
    head_errors: Callable[[Tensor], Sequence[float]] | None = None,
) -> Workload:
    """The call on q, k and v. A route's output may differ by `limit` from the oracle's for the same `Blocks`."""
    q, k, v = (inputs[name] for name in "qkv")
    with_fields = partial(Workload, inputs, partial(tileway.attention, sparsity=sparsity), head_errors=head_errors)

    def as_chosen(run: Callable[..., Any]) -> Workload:
        rows = sample(q.shape[1], SAMPLED_ROWS, q.device)
        last_head = q[-1, rows, -1].double(), k[-1, :, -1].double(), v[-1, :, -1].double()
        if sparsity:
            _, blocks = run(return_blocks=True)
            query, key, mask = (x[-1, -1] for x in blocks)
            truth, share = one_head(*last_head, key.long(), mask[query[rows]]), exact_share(*blocks)
        else:
            truth, share = oracle.attention(*(x[None, :, None] for x in last_head))[0, :, 0], 1.0

        def check(out: Tensor) -> Deviation:
            return against_truth("out", out[-1, rows, -1], truth, limit)

        return with_fields(check, exact_share=share, flops=share * 4.0 * q.numel() * k.shape[1])

    return with_fields(as_chosen=as_chosen)


def one_head(q: Tensor, k: Tensor, v: Tensor, key_block: Tensor, taken: Tensor) -> Tensor:
    """`oracle.sparse_attention` for one head and its `taken [queries, key blocks]`.

    The oracle finds the means through a matrix of key blocks × keys, which no GPU holds at the longest shape.
    """
    sizes = key_block.bincount(minlength=taken.shape[1]).to(q.dtype)
    sums = (x.new_zeros(len(sizes), x.shape[1]).index_add_(0, key_block, x) for x in (k, v))
    k_mean, v_mean = (x / sizes.clamp(min=1)[:, None] for x in sums)
    q = q * q.shape[1] ** -0.5
    scores = torch.cat([q @ k.T, q @ k_mean.T + sizes.log()], dim=1)
    scores.masked_fill_(torch.cat([~taken[:, key_block], taken], dim=1), -math.inf)
    return scores.softmax(dim=1) @ torch.cat([v, v_mean])


def sample(queries: int, most: int, device: torch.device) -> Tensor:
    """The indices of at most so many queries. They are random, since a fixed stride could follow a video's columns."""
    return torch.randperm(queries, generator=torch.Generator().manual_seed(0))[:most].to(device)


def exact_share(query: Tensor, key: Tensor, mask: Tensor) -> float:
    """The share of the pairs of a query and a key that these `Blocks` do not summarise. No key may be hidden."""
    batch, heads, query_blocks, key_blocks = mask.shape
    pairs = 0.0
    for b, h in product(range(batch), range(heads)):
        query_sizes = query[b, h].bincount(minlength=query_blocks).double()
        key_sizes = key[b, h // (heads // key.shape[1])].bincount(minlength=key_blocks).double()
        pairs += (query_sizes @ mask[b, h].double() @ key_sizes).item()
    return pairs / (query.numel() * key.shape[2])
