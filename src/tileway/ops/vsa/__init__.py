"""Video sparse attention and its stages."""

from tileway.ops.block_sparse.tiling import TileLayout
from tileway.ops.vsa.api import block_mean, block_sparse_attention, topk_mask, vsa
from tileway.ops.vsa.gating import combine

__all__ = ["TileLayout", "block_mean", "block_sparse_attention", "combine", "topk_mask", "vsa"]
