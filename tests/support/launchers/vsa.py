import torch

from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.vsa import triton as route
from tileway.ops.vsa.interface import Gated, Pattern


def call(_chip, batch, heads, tiling):
    call_other_variants()
    call_every_kernel(batch, heads, tiling)


def call_every_kernel(batch, heads, tiling, dim=128, dtype=torch.bfloat16):
    x = torch.empty(batch, tiling.num_tokens, heads, dim, dtype=dtype)
    means = route.tile_mean((x, x, x), tiling, None)
    route.tile_mean_backward(means[0], tiling, None)
    chosen = route.pack(torch.ones(batch, heads, tiling.num_tiles, tiling.num_tiles, dtype=torch.bool))
    route.choose(means[0], means[1], 1.0, 1, 0, chosen)
    route.topk_mask(x, 1)
    pattern, gated = Pattern(tiling, tiling, chosen), Gated(x, means[0].float())
    result = route.attend((x, x, x), pattern, 1.0, gated, dtype)
    route.attend_backward(x, (x, x, x), result, pattern, 1.0, means.unbind())
    route.gate_backward(x, gated, tiling, True)


def call_other_variants():
    """The other side of each flag, at the other head size and dtype."""
    x, tiling = torch.empty(1, 64, 1, 64, dtype=torch.float16), Tiling.blocks(64, 64)
    pattern, gated = Pattern(tiling, tiling), Gated(0.5, x[:, :1].float())
    result = route.attend((x, x, x), pattern, -1.0, gated, torch.float32)
    route.attend_backward(x, (x, x, x), result, pattern, -1.0)
    route.gate_backward(x, gated, tiling, False)
    route.tile_mean((x[..., :24],), tiling, None)
