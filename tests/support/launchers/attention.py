import torch

from tileway.ops.block_sparse import triton as engine
from tileway.ops.block_sparse.interface import Forward, Mask, Settings
from tileway.ops.block_sparse.tiling import Tiling


def call(_chip, batch, heads, tiling):
    """The forward under a key mask. Its group, its strides and its alignment change with the shape."""
    keys = tiling.num_tokens
    q, k = (torch.empty(batch, *shape, 128, dtype=torch.bfloat16) for shape in ((70, heads), (keys, 1)))
    key_mask = torch.ones(batch, keys + 1, heads, dtype=torch.bool)[:, 1:, 0]
    settings = Settings(Tiling.blocks(70, 64), Tiling.blocks(keys, 64), 1.0)
    engine.forward(Forward(q, k, k, Mask(keys=key_mask)), settings)
