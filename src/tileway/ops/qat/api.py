"""The public functions of quantisation-aware attention."""

from __future__ import annotations

from typing import Literal, overload

from torch import Tensor

from tileway.ops.qat import ops
from tileway.ops.validate import under_autocast


def nvfp4_fake_quantize(x: Tensor) -> Tensor:
    """`x` rounded to NVFP4 in groups of 16 along its last axis, in its own dtype. The gradient is the identity."""
    rounded: Tensor = ops.call_quantize(x)
    return rounded


@overload
def qat_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    kv_tile: int = ...,
    dv: str = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def qat_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = ...,
    scale: float | None = ...,
    kv_tile: int = ...,
    dv: str = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def qat_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    kv_tile: int = 128,
    dv: str = "row_max",
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention with q, k, v and the weights rounded to NVFP4, and with straight-through gradients.

    Args:
        q: Queries, `[batch, seq, heads, dim]` with any strides.
        k: Keys, likewise. Their length may differ from q's.
        v: Values, of k's shape.
        causal: A query sees only the keys up to its own place. The lengths must be equal.
        scale: The factor on the scores; `dim ** -0.5` by default.
        kv_tile: 32, 64 or 128: the running maximum moves once for so many keys. It is part of the arithmetic.
        dv: The weights in v's gradient are rounded before they are normalised ("row_max") or after
            ("normalized"). The second is FastVideo's, and rounds most of them to zero on long sequences.
        return_lse: Also return the natural log of the softmax denominator, fp32 `[batch, seq, heads]`.
    """
    out, _, lse, _ = ops.call_attention(*under_autocast(q, k, v), causal, scale, kv_tile, dv, return_lse)
    return (out, lse) if return_lse else out
