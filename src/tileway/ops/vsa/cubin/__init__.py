"""The `cubin` route: launchers of the precompiled kernels, one for each step of `Backend`."""

from tileway.ops.block_sparse.sm90.attention import attend, attend_backward
from tileway.ops.vsa.cubin.masks import choose, pack, topk_mask
from tileway.ops.vsa.cubin.means import gate_backward, tile_mean, tile_mean_backward

__all__ = [
    "attend",
    "attend_backward",
    "choose",
    "gate_backward",
    "pack",
    "tile_mean",
    "tile_mean_backward",
    "topk_mask",
]
