"""FastVideo's `fastvideo_kernel`, on tileway. Tensors are tiled, padded `[batch, heads, seq, dim]`, read as views."""

from tileway.integrations.fastvideo.borrowing import borrower

from .block_sparse_attn import block_sparse_attn, block_sparse_attn_from_indices
from .block_sparse_attn_varlen import block_sparse_attn_varlen
from .ops import video_sparse_attn, video_sparse_attn_bshd
from .version import __version__
from .vsa_utils import (
    VSA_TILE_SIZE,
    build_vsa_metadata,
    construct_variable_block_sizes,
    get_non_pad_index,
    get_reverse_tile_partition_indices,
    get_tile_partition_indices,
)

__all__ = [
    "VSA_TILE_SIZE",
    "__version__",
    "block_sparse_attn",
    "block_sparse_attn_from_indices",
    "block_sparse_attn_varlen",
    "build_vsa_metadata",
    "construct_variable_block_sizes",
    "get_non_pad_index",
    "get_reverse_tile_partition_indices",
    "get_tile_partition_indices",
    "video_sparse_attn",
    "video_sparse_attn_bshd",
]

__getattr__ = borrower(
    __name__,
    {
        "ops": ["sliding_tile_attention"],
        "vmoba": ["moba_attn_varlen", "process_moba_input", "process_moba_output"],
        "turbodiffusion_ops": ["Int8Linear", "FastRMSNorm", "FastLayerNorm", "int8_linear", "int8_quant"],
    },
)
