"""What `routes`, `smoke`, `bench` and `tune` know of this family."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tileway.measure.cases import Cases
from tileway.measure.families.vsa import benchmarks, smoke
from tileway.measure.families.vsa.shapes import WAN_1_3B

HEADS = WAN_1_3B.heads


def _meta(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def _vsa(dtype: torch.dtype, head_dim: int, seq: int) -> dict[str, Any]:
    """As many of Wan's frames as fit, with the other tokens as a prefix."""
    _, height, width = WAN_1_3B.grid
    frames, rest = divmod(seq, height * width)
    layout = {"grid": (frames, height, width), "prefix": rest or ()} if frames else {"grid": (1, 1, seq)}
    x = _meta(1, seq, HEADS, head_dim, dtype=dtype)
    return {"q": x, "k": x, "v": x, "gate": x, "sparsity": WAN_1_3B.sparsity, **layout}


def _block_sparse_attention(dtype: torch.dtype, head_dim: int, seq: int) -> dict[str, Any]:
    blocks = math.ceil(seq / 64)
    x = _meta(1, 64 * blocks, HEADS, head_dim, dtype=dtype)
    return {"q": x, "k": x, "v": x, "mask": _meta(1, HEADS, blocks, blocks, dtype=torch.bool)}


def _block_mean(dtype: torch.dtype, head_dim: int, seq: int) -> dict[str, Any]:
    return {"x": _meta(1, 64 * math.ceil(seq / 64), HEADS, head_dim, dtype=dtype)}


def _topk_mask(dtype: torch.dtype, head_dim: int, seq: int) -> dict[str, Any]:
    blocks = math.ceil(seq / 64)
    return {"scores": _meta(1, HEADS, blocks, blocks, dtype=dtype), "k": math.ceil(blocks / 5)}


CASES = {
    "vsa": Cases(_vsa, smoke.VSA, benchmarks.vsa, benchmarks.vsa_sweep),
    "block_sparse_attention": Cases(
        _block_sparse_attention, smoke.BLOCK_SPARSE_ATTENTION, benchmarks.block_sparse_attention
    ),
    "block_mean": Cases(_block_mean, smoke.BLOCK_MEAN, benchmarks.block_mean),
    "topk_mask": Cases(_topk_mask, smoke.TOPK_MASK, benchmarks.topk_mask),
}
