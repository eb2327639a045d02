"""What the stand-in's block-sparse functions share: FastVideo's forms of the arguments, on tileway's operators."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tileway.ops import validate
from tileway.ops.block_sparse.tiling import VOLUMES
from tileway.ops.operands import bounded
from tileway.ops.vsa import arguments, stages
from tileway.routing import forced, hosts, variables

LOG2_E = 1 / math.log(2)


def routes() -> str:
    """`forced()`, then FastVideo's own switches as the outermost block."""
    wants_triton = variables.switch("FASTVIDEO_VSA_TRITON") or variables.switch("FASTVIDEO_KERNEL_VSA_FORCE_TRITON")
    return hosts.with_outer_route(forced(), "triton") if wants_triton else forced()


def by_token(name: str, x: Tensor, seq_dim: int = 2) -> Tensor:
    """A `[batch, seq, heads, dim]` view of a tensor whose tokens lie along `seq_dim`."""
    if validate.tensor(name, x, validate.FLOATS).dim() != 4:
        raise ValueError(f"{name} must have four axes, with tokens along axis {seq_dim}, got shape {tuple(x.shape)}")
    return x.transpose(1, 2) if seq_dim == 2 else x


def qkv_by_token(q: Tensor, k: Tensor, v: Tensor, seq_dim: int = 2) -> tuple[Tensor, Tensor, Tensor]:
    """`by_token` of each. Their shapes are compared here, so that an error shows the axes that the caller gave."""
    views = by_token("q", q, seq_dim), by_token("k", k, seq_dim), by_token("v", v, seq_dim)
    validate.shape("k", k, (*q.shape[:seq_dim], k.shape[seq_dim], *q.shape[seq_dim + 1 :]), "q's batch, heads and dim")
    validate.shape("v", v, k.shape, "k's shape")
    return views


def reads_values(x: Tensor) -> bool:
    """Whether the values of indices are validated: where that costs no sync, or with `TILEWAY_CHECK=1`."""
    return not torch.compiler.is_compiling() and (x.is_cpu or variables.check())


def attend(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, sizes: Tensor, block: int, seq_dim: int = 2
) -> tuple[Tensor, Tensor]:
    """The output with q's axes, and the base-2 lse as `[batch, heads, seq]`."""
    qkv = qkv_by_token(q, k, v, seq_dim)
    call = arguments.block_sparse_attention(*qkv, as_mask(block_map), block=block, kv_sizes=sizes)
    out, lse, _ = stages.block_sparse_attention(*call, routes())
    return by_token("out", out, seq_dim), lse.mT.contiguous() * LOG2_E


def block_of(k: Tensor, sizes: Tensor) -> int:
    """The size of a block, where only the count of `sizes` tells it."""
    tokens, count = by_token("k", k).shape[1], validate.tensor("variable_block_sizes", sizes, validate.INDICES).numel()
    for block in VOLUMES:
        if block * count == tokens:
            return block
    raise ValueError(
        f"variable_block_sizes must hold one size for each block of 64, 128 or 256 in k's {tokens} tokens, got {count}"
    )


def as_mask(block_map: Tensor) -> Tensor:
    """Bool, with a batch axis."""
    if not isinstance(block_map, Tensor):
        raise TypeError(f"block_map must be a tensor, got {type(block_map).__name__}")
    if block_map.dim() not in (3, 4):
        raise ValueError(
            "block_map must be [batch, heads, query blocks, key blocks], with or without the batch, "
            f"got shape {tuple(block_map.shape)}"
        )
    return (block_map if block_map.dim() == 4 else block_map[None]).bool()


def from_indices(q2k_idx: Tensor, q2k_num: Tensor, sizes: Tensor) -> tuple[Tensor, Tensor]:
    """The mask of each row's first `q2k_num` indices, and `sizes`.

    An index out of range on a GPU cannot raise without a sync. It puts the sizes out of range, which gives NaN.
    """
    validate.tensor("q2k_idx", q2k_idx, validate.INDICES)
    validate.tensor("q2k_num", q2k_num, validate.INDICES, q2k_idx.device)
    validate.shape("q2k_num", q2k_num, q2k_idx.shape[:-1], "one count for each row of q2k_idx")
    if reads_values(q2k_num):
        bounded("q2k_num", q2k_num, 0, q2k_idx.shape[-1])
    blocks = sizes.numel()
    unused = torch.arange(q2k_idx.shape[-1], device=q2k_idx.device) >= q2k_num[..., None]
    used = q2k_idx.masked_fill(unused, 0)
    if blocks and not torch.compiler.is_compiling():
        used = bounded("q2k_idx", used, 0, blocks - 1)
    columns = used.clamp(0, max(blocks - 1, 0))
    mask = unused.new_zeros(*q2k_num.shape, blocks + 1)  # The last column takes the unused entries.
    mask.scatter_(-1, columns.masked_fill(unused, blocks).long(), True)
    return mask[..., :blocks], sizes.masked_fill((columns != used).any(), -1)
