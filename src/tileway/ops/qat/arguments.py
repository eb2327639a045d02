"""Checks each public function's arguments, and returns them as its torch operator takes them."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tileway.ops import validate
from tileway.ops.qat.interface import Settings

KV_TILES = (32, 64, 128)
DV_MODES = ("row_max", "normalized")


def nvfp4_fake_quantize(x: Any) -> Tensor:
    values = validate.tensor("x", x, validate.FLOATS)
    if values.dim() == 0:
        raise ValueError("x must have at least one axis, got a tensor with none")
    return values


def qat_attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: Any = False,
    scale: Any = None,
    kv_tile: Any = 128,
    dv: Any = "row_max",
    return_lse: Any = False,
) -> tuple[tuple[Tensor, Tensor, Tensor], Settings]:
    validate.flag("return_lse", return_lse)
    q, k, v = validate.qkv(q, k, v)
    validate.flag("causal", causal)
    if causal and q.shape[1] != k.shape[1]:
        raise ValueError(f"causal needs q and k of equal length, got {q.shape[1]} and {k.shape[1]}")
    kv_tile = validate.integer("kv_tile", kv_tile, least=0)
    if kv_tile not in KV_TILES:
        raise ValueError(f"kv_tile must be 32, 64 or 128, got {kv_tile}")
    if not isinstance(dv, str):
        raise TypeError(f"dv must be 'row_max' or 'normalized', got {type(dv).__name__}")
    if dv not in DV_MODES:
        raise ValueError(f"dv must be 'row_max' or 'normalized', got {dv!r}")
    return (q, k, v), Settings(causal, validate.scale(scale, q), kv_tile, dv)
