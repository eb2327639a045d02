"""What the stages and the linear branch share: the head sizes of their fast routes, and the activation of a head."""

from __future__ import annotations

from torch import Tensor
from torch.nn.functional import silu

from tileway.ops.operands import wide

DIMS = (16, 32, 64, 128, 256)
FLOOR = 1e-12  # of a squared norm, and of α on a bridge


def dim_refusals(dim: int) -> list[str]:
    return [] if dim in DIMS else [f"head size is {dim}, needs a power of two from {DIMS[0]} to {DIMS[-1]}"]


def widened(x: Tensor) -> Tensor:
    return x.to(wide(x.dtype))


def activated(y: Tensor, l2norm: bool) -> Tensor:
    """`silu`, and then `unit` if asked, as the reference routes define them."""
    z = silu(y)
    return z / z.square().sum(-1, keepdim=True).clamp_min(FLOOR).sqrt() if l2norm else z
