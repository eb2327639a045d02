"""Maps of blocks as lists of indices."""

from __future__ import annotations

import torch
from torch import Tensor

from tileway.integrations.fastvideo.borrowing import borrower

__getattr__ = borrower(__name__, {"triton_kernels.index": ["topk_index_to_map", "invert_indices"]})


def map_to_index(block_map: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's selected columns, ascending and padded with −1, and their count. Both are int32."""
    mask, blocks = block_map.bool(), block_map.shape[-1]
    columns = torch.arange(blocks, dtype=torch.int32, device=mask.device).where(mask, blocks).sort().values
    return columns.masked_fill_(columns == blocks, -1).contiguous(), mask.sum(-1, dtype=torch.int32)
