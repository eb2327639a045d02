"""The public function of dense attention."""

from __future__ import annotations

from torch import Tensor

from tileway.ops.attention import ops
from tileway.ops.validate import under_autocast


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    precision: str = "full",
) -> Tensor:
    """Softmax attention of every query over every key. It is not causal, and is for inference only.

    Args:
        q: Queries, `[batch, seq, heads, dim]` with any strides.
        k: Keys, `[batch, keys, kv_heads, dim]`, of any length. Query head h reads KV head `h // (heads / kv_heads)`.
        v: Values, of k's shape.
        scale: The factor on the scores; `dim ** -0.5` by default.
        key_mask: Bool `[batch or 1, keys]`. A false key does not exist, and may hold NaN. With no key left, a query
            gives zeros.
        precision: "full", or "int8" to allow 8-bit products on the routes that have them.
    """
    out: Tensor = ops.call_attention(*under_autocast(q, k, v), key_mask, scale, precision)
    return out
