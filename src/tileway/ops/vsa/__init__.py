"""Video sparse attention and its stages."""

from tileway.ops.vsa.api import block_mean, block_sparse_attention, topk_mask, vsa
from tileway.ops.vsa.gating import combine
from tileway.ops.vsa.layout import TileLayout

__all__ = ["TileLayout", "block_mean", "block_sparse_attention", "combine", "topk_mask", "vsa"]
