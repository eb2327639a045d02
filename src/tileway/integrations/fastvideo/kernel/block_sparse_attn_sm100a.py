"""The names of FastVideo's Blackwell forward. Here they take the usual routes, on any GPU."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from tileway.ops import validate
from tileway.ops.block_sparse.tiling import VOLUMES
from tileway.routing import hosts

from .block_sparse_attn import block_sparse_attn, block_sparse_attn_from_indices

BHSD = True  # These functions take `[batch, heads, seq, dim]` tensors.
HEAD_DIM = 128
_HAS_VSA_SM100A = True


def _one_block(empty: Callable[..., Tensor], dim: int) -> tuple[Tensor, ...]:
    x = empty(1, 64, 1, dim)
    return x, x, x, empty(1, 1, 1, 1, dtype=torch.bool)


_has_fast_route = hosts.fast_route_predicate("block_sparse_attention", _one_block)


def is_supported(q: Tensor, variable_block_sizes: Tensor) -> bool:
    """Whether a fast route takes self-attention on these tensors. It reads no value."""
    sizes = variable_block_sizes
    if not q.is_cuda or q.dim() != 4 or sizes.device != q.device or sizes.dtype not in validate.INDICES:
        return False
    is_tiled = any(q.shape[2] == block * sizes.numel() for block in VOLUMES)
    return is_tiled and _has_fast_route(q.dtype, q.shape[3])


def block_sparse_attn_sm100a(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q2k_idx: Tensor,
    q2k_num: Tensor,
    variable_block_sizes: Tensor,
    need_lse: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """`block_sparse_attn_from_indices`, with None for an lse that is not needed."""
    out, lse = block_sparse_attn_from_indices(q, k, v, q2k_idx, q2k_num, variable_block_sizes)
    return out, lse if need_lse else None


def block_sparse_attn_sm100a_from_mask(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, None]:
    """`block_sparse_attn`, with None for the lse."""
    return block_sparse_attn(q, k, v, block_map, variable_block_sizes)[0], None
