"""What the `routes`, `smoke` and `bench` commands know of this family."""

from __future__ import annotations

from typing import Any

import torch

from tileway.measure.cases import Cases
from tileway.measure.families.decode import benchmarks, smoke
from tileway.measure.families.decode.benchmarks import LONG


def _decode(dtype: torch.dtype, head_dim: int, seq: int) -> dict[str, Any]:
    cache = torch.empty(1, seq, LONG.kv_heads, head_dim, dtype=dtype, device="meta")
    return {"q": cache.new_empty(1, 1, LONG.heads, head_dim), "k": cache, "v": cache}


def _merge(dtype: torch.dtype, head_dim: int, _seq: int) -> dict[str, Any]:
    outs = torch.empty(2, 1, 1, LONG.heads, head_dim, dtype=dtype, device="meta")
    return {"outs": outs, "lses": outs.new_empty(outs.shape[:4], dtype=torch.float32)}


CASES = {
    "decode_attention": Cases(_decode, smoke.DECODE_ATTENTION, benchmarks.decode_attention),
    "merge_attention": Cases(_merge, smoke.MERGE_ATTENTION, benchmarks.merge_attention),
}
