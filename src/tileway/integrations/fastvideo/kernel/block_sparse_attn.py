"""Block-sparse attention from a map or from lists of indices. Each gives `(out, lse)`, with lse in base 2."""

from __future__ import annotations

from torch import Tensor

from tileway.integrations.fastvideo import sparse
from tileway.integrations.fastvideo.borrowing import borrower

from .triton_kernels.index import map_to_index

_KERNELS = ("backward_triton", "sm90", "backward_sm90", "sm100a_op")
__getattr__ = borrower(__name__, {"block_sparse_attn": [f"block_sparse_attn_{each}" for each in _KERNELS]})


def block_sparse_attn(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    """Each block of queries attends to the key blocks that its row of `block_map` selects."""
    return sparse.attend(q, k, v, block_map, variable_block_sizes, sparse.block_of(k, variable_block_sizes))


def block_sparse_attn_from_indices(
    q: Tensor, k: Tensor, v: Tensor, q2k_idx: Tensor, q2k_num: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    """Each block of queries attends to the first `q2k_num` key blocks in its row of `q2k_idx`."""
    block = sparse.block_of(k, variable_block_sizes)
    return sparse.attend(q, k, v, *sparse.from_indices(q2k_idx, q2k_num, variable_block_sizes), block)


block_sparse_attn_triton = block_sparse_attn_from_indices  # The selector chooses the route, whatever the name says.


def _map_to_index(block_map: Tensor) -> tuple[Tensor, Tensor]:
    return map_to_index(sparse.as_mask(block_map))
