"""Checks the public function's arguments, and returns them as its torch operator takes them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileway.ops import validate


class Attention(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    key_mask: Tensor | None
    scale: float
    precision: str
    sparsity: float
    prefix: int
    suffix: int
    return_blocks: bool


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    scale: Any = None,
    key_mask: Any = None,
    precision: Any = "full",
    sparsity: Any = 0.0,
    prefix: Any = 0,
    suffix: Any = 0,
    return_blocks: Any = False,
) -> Attention:
    q = validate.activation("q", validate.autocast(q))
    k, v = validate.activation("k", validate.autocast(k), q), validate.activation("v", validate.autocast(v), q)
    (batch, _, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    validate.shape("k", k, (batch, keys, kv_heads, dim), "q's batch and dim")
    validate.shape("v", v, k.shape, "k's shape")
    if (heads % kv_heads if kv_heads else heads) != 0:
        shapes = f"q is {tuple(q.shape)} and k is {tuple(k.shape)}, as [batch, seq, heads, dim]"
        raise ValueError(f"q's heads must be a multiple of k's, got {heads} and {kv_heads}: {shapes}")
    if key_mask is not None:
        got = tuple(validate.tensor("key_mask", key_mask, (torch.bool,), q.device).shape)
        if got[1:] != (keys,) or (got[0] != 1 and got[0] != batch):
            raise ValueError(f"key_mask must have shape ({batch} or 1, {keys}) as [batch, keys], got {got}")
    validate.no_gradients("attention", q=q, k=k, v=v)
    precision = validate.choice("precision", precision, validate.PRECISIONS)
    sparsity = validate.share("sparsity", sparsity, allows_one=False)
    if validate.flag("return_blocks", return_blocks) and sparsity == 0:
        raise ValueError("return_blocks needs a sparsity above 0, got 0: dense attention has no blocks")
    prefix, suffix = _exact_tokens(prefix, suffix, q.shape[1], keys)
    return Attention(q, k, v, key_mask, validate.scale(scale, q), precision, sparsity, prefix, suffix, return_blocks)


def _exact_tokens(prefix: Any, suffix: Any, queries: int, keys: int) -> tuple[int, int]:
    prefix, suffix = validate.integer("prefix", prefix, least=0), validate.integer("suffix", suffix, least=0)
    if prefix + suffix > 0 and queries != keys:
        raise ValueError(f"prefix and suffix need as many queries as keys, got {queries} and {keys}")
    if prefix + suffix > keys:
        raise ValueError(f"prefix and suffix must together be at most the {keys} tokens, got {prefix} and {suffix}")
    return prefix, suffix
