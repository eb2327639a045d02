"""Block-sparse attention over several packed sequences, with no host sync.

Each has a launch of its own. In a shared one, its neighbours would decide the order of its sums, and so its last bits.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from tileway.integrations.fastvideo import sparse

BLOCK_SIZE = 64


def block_sparse_attn_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    q2k_idx_list: Sequence[Tensor],
    q2k_num_list: Sequence[Tensor],
    variable_block_sizes_list: Sequence[Tensor],
    q_variable_block_sizes_list: Sequence[Tensor] | None = None,
    block_size: int = BLOCK_SIZE,
) -> Tensor:
    """The output, of q's shape. Each list has one entry for each sequence.

    Args:
        q: Queries, `[tokens, heads, dim]`: the sequences one after another, in tile order, without padding.
        k: Keys, likewise.
        v: Values, of k's shape.
        cu_seqlens_q: Where each sequence's queries begin, and where the last one's end.
        cu_seqlens_kv: The same for the keys.
        q2k_idx_list: `[1, heads, query blocks, any]`: key blocks, counted within their sequence.
        q2k_num_list: `[1, heads, query blocks]`: how many of those are used.
        variable_block_sizes_list: The tokens in each key block.
        q_variable_block_sizes_list: The tokens in each query block. By default the blocks are full.
        block_size: 64, 128 or 256.
    """
    if q.dim() != 3 or k.dim() != 3 or v.shape != k.shape:
        raise ValueError(f"q, k and v must be [tokens, heads, dim], got {[tuple(x.shape) for x in (q, k, v)]}")
    sizes = [each.to(q.device) for each in variable_block_sizes_list]
    if q_variable_block_sizes_list is None:
        q_sizes = [torch.full(each.shape[-1:], block_size, device=q.device) for each in q2k_num_list]
    else:
        q_sizes = [each.to(q.device) for each in q_variable_block_sizes_list]
    counts = [len(cu_seqlens_q) - 1, len(cu_seqlens_kv) - 1, *map(len, (q2k_idx_list, q2k_num_list, sizes, q_sizes))]
    if len(set(counts)) != 1 or not sizes:
        raise ValueError(f"the offsets and the lists must describe the same sequences, at least one, got {counts}")

    if sparse.reads_values(q):
        _validate_lengths("cu_seqlens_q", cu_seqlens_q, len(q), q_sizes, may_end_early=True)
        _validate_lengths("cu_seqlens_kv", cu_seqlens_kv, len(k), sizes, may_end_early=False)

    queries, keys = _tokens(q, cu_seqlens_q, q_sizes, block_size), _tokens(k, cu_seqlens_kv, sizes, block_size)
    qs, ks, vs = (
        torch.split(_padded(x, tokens), [len(each) * block_size for each in blocks], 1)
        for x, tokens, blocks in ((q, queries, q_sizes), (k, keys, sizes), (v, keys, sizes))
    )
    outs = []
    for index, (indices, used) in enumerate(zip(q2k_idx_list, q2k_num_list, strict=True)):
        selection = sparse.from_indices(indices.to(q.device), used.to(q.device), sizes[index])
        outs.append(sparse.attend(qs[index], ks[index], vs[index], *selection, block_size, seq_dim=1)[0][0])
    return outs[0].new_zeros(len(q) + 1, *q.shape[1:]).index_copy_(0, queries, torch.cat(outs))[:-1]


def _validate_lengths(name: str, offsets: Tensor, tokens: int, sizes: Sequence[Tensor], *, may_end_early: bool) -> None:
    """A token outside the blocks would be dropped, and a key that is not there would take weight."""
    for index, (start, end) in enumerate(pairwise(offsets.tolist())):
        if not 0 <= start <= end <= tokens:
            raise ValueError(f"{name} must ascend within [0, {tokens}], got {start} and then {end}")
        room = int(sizes[index].sum())
        if end - start > room or (end - start < room and not may_end_early):
            raise ValueError(f"{name} gives sequence {index} {end - start} tokens, but its blocks' sizes sum to {room}")


def _tokens(x: Tensor, offsets: Tensor, sizes: Sequence[Tensor], block: int) -> Tensor:
    """The row of `x` that belongs in each slot of the padded blocks, and `len(x)` for padding."""
    offsets, ranks, parts = offsets.to(x.device).clamp(0, len(x)), torch.arange(block, device=x.device), []
    for index, unclamped in enumerate(sizes):
        own = unclamped.clamp(0, block)
        tokens = (offsets[index] + own.cumsum(0) - own)[:, None] + ranks
        parts.append(tokens.masked_fill((ranks >= own[:, None]) | (tokens >= offsets[index + 1]), len(x)))
    return torch.cat(parts).flatten()


def _padded(x: Tensor, tokens: Tensor) -> Tensor:
    rows = x.index_select(0, tokens.clamp(max=len(x) - 1))
    return rows.masked_fill_((tokens == len(x))[:, None, None], 0)[None]
