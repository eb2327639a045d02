import torch

from tileway.ops.vdn.branch.interface import Conv
from tileway.ops.vdn.branch.triton import activation

# Head size, dtype, l2norm. The largest head is on a chip with the least shared memory.
VARIANTS = {
    80: (256, torch.float16, True),
    90: (128, torch.bfloat16, True),
    100: (64, torch.bfloat16, False),
    120: (16, torch.float16, True),
}


def call(chip, batch, heads, tiling):
    dim, dtype, l2norm = VARIANTS[chip]
    x = torch.empty(batch, torch.Size(tiling.grid).numel(), heads, dim, dtype=dtype)
    for conv in (None, Conv(torch.empty(heads * dim, 5, 5), torch.empty(heads * dim, 5))):
        activation.features(x, conv, tiling.grid, l2norm)
        activation.features_backward(x, x, conv, tiling.grid, l2norm, x)
