"""What the `routes`, `smoke` and `bench` commands know of window attention."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from tileway.measure.accuracy import Deviation, against_plain
from tileway.measure.cases import Cases, Check
from tileway.ops.vdn.window import benchmarks, plain, window_attention


def _example(dtype: torch.dtype, head_dim: int, seq: int) -> dict[str, Any]:
    x = torch.empty(1, seq, benchmarks.HEADS, head_dim, dtype=dtype, device="meta")
    per_frame = min(seq, benchmarks.GRID[1] * benchmarks.GRID[2])
    return {"q": x, "k": x, "v": x, "grid": (seq // per_frame, 1, per_frame), "prefix": seq % per_frame}


def _check(dtype: torch.dtype, head_dim: int, anchors: str, device: torch.device) -> list[Deviation]:
    options: dict[str, Any] = {"grid": (9, 5, 7), "prefix": 21, "chunk": 2, "anchors": anchors}
    inputs = {name: torch.randn(2, 21 + 9 * 5 * 7, 2, head_dim).to(device, dtype) for name in "qkv"}
    return against_plain(partial(window_attention, **options), partial(plain.window_attention, **options), inputs)


_CHECKS = (
    Check("bfloat16, head size 128, both anchors", partial(_check, torch.bfloat16, 128, "both")),
    Check("float16, head size 64, anchor rows", partial(_check, torch.float16, 64, "rows")),
)
CASES = {"window_attention": Cases(_example, _CHECKS, benchmarks.window_attention)}
