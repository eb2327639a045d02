"""What `routes`, `smoke`, `bench` and `tune` know of this family."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from tileway.measure.cases import Benchmark, Cases, Mode
from tileway.measure.families.decode import benchmarks, smoke
from tileway.measure.families.decode.benchmarks import LONG


def _decode(dtype: torch.dtype, head_dim: int, seq: int) -> dict[str, Any]:
    cache = torch.empty(1, seq, LONG.kv_heads, head_dim, dtype=dtype, device="meta")
    return {"q": cache.new_empty(1, 1, LONG.heads, head_dim), "k": cache, "v": cache}


def _merge(dtype: torch.dtype, head_dim: int, _seq: int) -> dict[str, Any]:
    outs = torch.empty(2, 1, 1, LONG.heads, head_dim, dtype=dtype, device="meta")
    return {"outs": outs, "lses": outs.new_empty(outs.shape[:4], dtype=torch.float32)}


def _tuning(device: torch.device) -> list[Benchmark]:
    """The long cache, in a graph and eagerly. A CPU has only small shapes."""
    offered = benchmarks.decode_attention(device)
    return [replace(each, modes=(Mode.GRAPH, Mode.HOST)) for each in offered if each.shape == str(LONG)] or offered[:1]


CASES = {
    "decode_attention": Cases(_decode, smoke.DECODE_ATTENTION, benchmarks.decode_attention, tuning=_tuning),
    "merge_attention": Cases(_merge, smoke.MERGE_ATTENTION, benchmarks.merge_attention),
}
