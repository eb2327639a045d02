"""Block-sparse attention with blocks of 128 and 256. Each gives `(out, lse)`, with lse `[B, H, S]` in base 2."""

from __future__ import annotations

from torch import Tensor

from tileway.integrations.fastvideo.sparse import attend


def block_sparse_attn_128(
    q: Tensor, k: Tensor, v: Tensor, logical_block_map_128: Tensor, logical_variable_block_sizes_128: Tensor
) -> tuple[Tensor, Tensor]:
    """On `[batch, heads, seq, dim]` tensors."""
    return attend(q, k, v, logical_block_map_128, logical_variable_block_sizes_128, 128)


def block_sparse_attn_128_bshd(
    q: Tensor, k: Tensor, v: Tensor, logical_block_map_128: Tensor, logical_variable_block_sizes_128: Tensor
) -> tuple[Tensor, Tensor]:
    """On `[batch, seq, heads, dim]` tensors."""
    return attend(q, k, v, logical_block_map_128, logical_variable_block_sizes_128, 128, seq_dim=1)


def block_sparse_attn_256(
    q: Tensor, k: Tensor, v: Tensor, logical_block_map_256: Tensor, logical_variable_block_sizes_256: Tensor
) -> tuple[Tensor, Tensor]:
    """On `[batch, heads, seq, dim]` tensors."""
    return attend(q, k, v, logical_block_map_256, logical_variable_block_sizes_256, 256)


def block_sparse_attn_256_bshd(
    q: Tensor, k: Tensor, v: Tensor, logical_block_map_256: Tensor, logical_variable_block_sizes_256: Tensor
) -> tuple[Tensor, Tensor]:
    """On `[batch, seq, heads, dim]` tensors."""
    return attend(q, k, v, logical_block_map_256, logical_variable_block_sizes_256, 256, seq_dim=1)
