"""The public function of the family."""

from __future__ import annotations

from typing import Literal, overload

from torch import Tensor

from tileway.ops.attention import ops
from tileway.ops.attention.blocks import Blocks
from tileway.ops.validate import under_autocast


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    precision: str = "full",
    sparsity: float = 0.0,
    prefix: int = 0,
    suffix: int = 0,
    return_blocks: Literal[False] = False,
) -> Tensor: ...


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    precision: str = "full",
    sparsity: float,
    prefix: int = 0,
    suffix: int = 0,
    return_blocks: Literal[True],
) -> tuple[Tensor, Blocks]: ...


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    precision: str = "full",
    sparsity: float = 0.0,
    prefix: int = 0,
    suffix: int = 0,
    return_blocks: bool = False,
) -> Tensor | tuple[Tensor, Blocks]:
    """Softmax attention of every query over every key. It is not causal, and is for inference only.

    With `sparsity`, queries and keys are regrouped into blocks of similar tokens. A query block attends exactly to its
    best key blocks, and each other key block enters the same softmax as one key, made of its means.

    Args:
        q: Queries, `[batch, seq, heads, dim]` with any strides.
        k: Keys, `[batch, keys, kv_heads, dim]`, of any length. Query head h reads KV head `h // (heads / kv_heads)`.
        v: Values, of k's shape.
        scale: The factor on the scores; `dim ** -0.5` by default.
        key_mask: Bool `[batch or 1, keys]`. A false key does not exist, and may hold NaN. With no key left, a query
            gives zeros.
        precision: "full", or "int8" to allow 8-bit products on the routes that have them.
        sparsity: The share of key blocks that a query block only summarises, in `[0, 1)`.
        prefix: So many tokens at the start, such as text, see every key exactly and are seen exactly by every query.
            q and k must then have the same length.
        suffix: Likewise, at the end.
        return_blocks: Also return the `Blocks` that define the result. It needs a `sparsity` above 0.
    """
    q, k, v = under_autocast(q, k, v)
    results: list[Tensor]
    results = ops.call_attention(q, k, v, key_mask, scale, precision, sparsity, prefix, suffix, return_blocks)
    return (results[0], Blocks(*results[1:])) if return_blocks else results[0]
