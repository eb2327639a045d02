"""A workload of `attention` with `sparsity`, on which each route is judged by the blocks that it chose."""

from __future__ import annotations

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
        q_head, k_head, v_head = (x[-1:, :, -1:].double() for x in (q[:, rows], k, v))
        if sparsity:
            _, blocks = run(return_blocks=True)
            query, key, mask = (x[-1:, -1:] for x in blocks)
            truth = oracle.sparse_attention(q_head, k_head, v_head, (query[:, :, rows], key, mask))
            share = exact_share(*blocks)
        else:
            truth, share = oracle.attention(q_head, k_head, v_head), 1.0

        def check(out: Tensor) -> Deviation:
            return against_truth("out", out[-1:, rows, -1:], truth, limit)

        return with_fields(check, exact_share=share, flops=share * 4.0 * q.numel() * k.shape[1])

    return with_fields(as_chosen=as_chosen)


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
