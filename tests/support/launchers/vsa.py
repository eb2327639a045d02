import torch

from tileway.ops.block_sparse import masks
from tileway.ops.block_sparse import triton as engine
from tileway.ops.block_sparse.interface import Backward, Forward, Mask, Settings
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.vsa import triton as route
from tileway.ops.vsa.interface import Gate, Gated, Top


def call(_chip, batch, heads, tiling):
    call_other_variants()
    call_every_kernel(batch, heads, tiling)


def call_every_kernel(batch, heads, tiling, dim=128, dtype=torch.bfloat16):
    x = torch.empty(batch, tiling.num_tokens, heads, dim, dtype=dtype)
    means = route.mean(((x, x, x), None), tiling)
    route.mean_backward((means[:1], None), tiling)
    chosen = masks.pack(torch.ones(batch, heads, tiling.num_tiles, tiling.num_tiles, dtype=torch.bool))
    route.choose((means, chosen), Top(range(tiling.num_tiles), 0, 1, 1.0))
    route.topk(x, 1)
    settings, coarse = Settings(tiling, tiling, 1.0, ungated=dtype), means[0].float()
    out, lse, _ = engine.forward(Forward(x, x, x, Mask(chosen), x, coarse), settings)
    engine.backward(Backward(x, x, x, x, out, lse, Mask(chosen), means.unbind()), settings)
    route.gate_backward(Gated(x, x, coarse), Gate(tiling, 0.0, has_gradient=True))


def call_other_variants():
    """The other side of each flag, at the other head size and dtype."""
    x, tiling = torch.empty(1, 64, 1, 64, dtype=torch.float16), Tiling.blocks(64, 64)
    settings, coarse = Settings(tiling, tiling, -1.0, 0.5, torch.float32), x[:, :1].float()
    out, lse, _ = engine.forward(Forward(x, x, x, coarse=coarse), settings)
    engine.backward(Backward(x, x, x, x, out, lse), settings)
    route.gate_backward(Gated(x, None, coarse), Gate(tiling, 0.5, has_gradient=False))
    route.mean(((x[..., :24],), None), tiling)
