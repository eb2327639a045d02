"""Window attention's smoke checks: a prefix and ragged frames, forward and backward."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from tileway.measure.accuracy import Deviation, against_plain
from tileway.measure.cases import Check
from tileway.measure.families.vdn_window import oracle
from tileway.ops.vdn.window import api


def _accurate(dtype: torch.dtype, head_dim: int, anchors: str, device: torch.device) -> list[Deviation]:
    options: dict[str, Any] = {"grid": (9, 5, 7), "prefix": 21, "chunk": 2, "anchors": anchors}
    inputs = {name: torch.randn(2, 21 + 9 * 5 * 7, 2, head_dim).to(device, dtype) for name in "qkv"}
    return against_plain(partial(api.window_attention, **options), partial(oracle.window_attention, **options), inputs)


WINDOW_ATTENTION = [
    Check("bfloat16, head size 128, both anchors", partial(_accurate, torch.bfloat16, 128, "both")),
    Check("float16, head size 64, anchor rows", partial(_accurate, torch.float16, 64, "rows")),
]
