"""Video sparse attention on tiled tensors.

FastVideo's tests replay these steps and demand equal bits, and they count calls by patching this module's globals. So
the coarse branch stays in the input's dtype, and the gated sum is not fused into the attention kernel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tileway.integrations.fastvideo.borrowing import borrower
from tileway.integrations.fastvideo.sparse import by_token, qkv_by_token, reads_values
from tileway.ops import validate
from tileway.ops.block_sparse.tiling import VOLUMES
from tileway.ops.operands import bounded
from tileway.ops.vsa import combine

from .block_sparse_attn import block_sparse_attn
from .block_sparse_attn_256 import (
    block_sparse_attn_128,
    block_sparse_attn_128_bshd,
    block_sparse_attn_256,
    block_sparse_attn_256_bshd,
)
from .triton_kernels.fused_compress_topk import block_means, fused_block_mean, fused_topk_mask

__getattr__ = borrower(__name__, {"ops": ["sliding_tile_attention", "sliding_tile_attention_triton", "sta_fwd"]})


def video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    """Attention over each tile's `topk` best tiles, plus the gate times the attention between the tiles' means.

    Args:
        q: Queries, `[batch, heads, seq, dim]` in tile order, each tile padded with zeros.
        k: Keys, likewise. Their length may differ from q's.
        v: Values, of k's shape.
        variable_block_sizes: How many tokens each tile of keys holds.
        q_variable_block_sizes: The same for the queries.
        topk: The number of key tiles that a query tile takes.
        block_size: The tile's extents; its volume, 64, 128 or 256; or the side of a cube.
        compress_attn_weight: The gate, of q's shape. None means 1.
    """
    sizes, q_sizes, gate = variable_block_sizes, q_variable_block_sizes, compress_attn_weight
    block = _validate(q, k, v, sizes, q_sizes, block_size, gate, 2)
    means = fused_block_mean(q, q_sizes, block), fused_block_mean(k, sizes, block), fused_block_mean(v, sizes, block)
    coarse, mask = _coarse(*means, topk)
    attend = {64: block_sparse_attn, 128: block_sparse_attn_128, 256: block_sparse_attn_256}[block]
    return _combine_coarse_sparse(coarse, attend(q, k, v, mask, sizes)[0], gate, block, 2)


def video_sparse_attn_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    """`video_sparse_attn` on `[batch, seq, heads, dim]` tensors."""
    sizes, q_sizes, gate = variable_block_sizes, q_variable_block_sizes, compress_attn_weight
    block = _validate(q, k, v, sizes, q_sizes, block_size, gate, 1)
    means = block_means(q, q_sizes, block, 1), block_means(k, sizes, block, 1), block_means(v, sizes, block, 1)
    coarse, mask = _coarse(*means, topk)
    if block == 64:
        sparse = block_sparse_attn(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, sizes)[0]
        sparse = sparse.transpose(1, 2)
    else:
        sparse = (block_sparse_attn_128_bshd if block == 128 else block_sparse_attn_256_bshd)(q, k, v, mask, sizes)[0]
    return _combine_coarse_sparse(coarse.transpose(1, 2), sparse, gate, block, 1)


def _coarse(q_means: Tensor, k_means: Tensor, v_means: Tensor, topk: int) -> tuple[Tensor, Tensor]:
    """The means' attention output and the chosen tiles. Without grad, the scores end with this call."""
    scores = torch.matmul(q_means, k_means.mT) / q_means.shape[3] ** 0.5
    return torch.matmul(scores.softmax(-1), v_means), fused_topk_mask(scores, topk)


def _combine_coarse_sparse(out_c: Tensor, out_s: Tensor, weight: Tensor | None, block: int, seq_dim: int) -> Tensor:
    """`out_s + weight · out_c`, with one row of `out_c` for each block. It reuses `out_s` unless autograd tracks it."""
    if seq_dim not in (1, 2):
        raise ValueError(f"seq_dim must be 1 or 2, got {seq_dim!r}")
    coarse, sparse = by_token("out_c", out_c, seq_dim), by_token("out_s", out_s, seq_dim)
    shape = list(out_c.shape)
    shape[seq_dim] *= validate.integer("block", block, least=1)
    validate.shape("out_s", out_s, tuple(shape), f"{block} tokens for each row of out_c")
    gate = _gate(weight, out_s, seq_dim)
    return by_token("out", combine(coarse, sparse, gate, block=block, reuse_sparse=True), seq_dim)


def _gate(weight: Tensor | None, like: Tensor, seq_dim: int) -> Tensor | float:
    if weight is None:
        return 1.0
    validate.tensor("compress_attn_weight", weight, validate.FLOATS, like.device)
    validate.shape("compress_attn_weight", weight, like.shape, "the output's shape")
    return by_token("compress_attn_weight", weight, seq_dim)


def _validate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sizes: Tensor,
    q_sizes: Tensor,
    block_size: int | Sequence[int],
    gate: Tensor | None,
    seq_dim: int,
) -> int:
    """Validates all arguments before the first launch, and gives the tile's volume."""
    if isinstance(block_size, (tuple, list)):
        block = math.prod(validate.integers("block_size", block_size, least=1, length=3))
    else:
        side = validate.integer("block_size", block_size, least=1)
        block = side if side in VOLUMES else side**3
    if block not in VOLUMES:
        raise ValueError(f"block_size must give a tile of 64, 128 or 256 tokens, got {block_size} with {block}")
    queries, keys, _ = validate.qkv(*qkv_by_token(q, k, v, seq_dim))
    for name, counts, x in (("q_variable_block_sizes", q_sizes, queries), ("variable_block_sizes", sizes, keys)):
        if x.shape[1] % block:
            raise ValueError(f"the lengths must be divisible by {block}, got {queries.shape[1]} and {keys.shape[1]}")
        validate.tensor(name, counts, validate.INDICES, q.device)
        validate.shape(name, counts, (x.shape[1] // block,), "one size for each tile")
        if reads_values(counts):
            bounded(name, counts, 0, block)
    _gate(gate, q, seq_dim)
    return block
