"""What `routes`, `smoke`, `bench` and `tune` know of this family."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from tileway.measure.cases import Cases
from tileway.measure.families.qat import benchmarks, smoke


def _example(names: str, dtype: torch.dtype, head_dim: int, seq: int) -> dict[str, Any]:
    return dict.fromkeys(names, torch.empty(1, seq, benchmarks.VIDEO.heads, head_dim, dtype=dtype, device="meta"))


CASES = {
    "nvfp4_fake_quantize": Cases(partial(_example, "x"), smoke.NVFP4_FAKE_QUANTIZE, benchmarks.nvfp4_fake_quantize),
    "qat_attention": Cases(partial(_example, "qkv"), smoke.QAT_ATTENTION, benchmarks.qat_attention),
}
