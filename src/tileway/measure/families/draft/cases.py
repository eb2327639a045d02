"""What `routes`, `smoke`, `bench` and `tune` know of this family. Its sizes are fixed: only the dtype varies."""

from __future__ import annotations

from typing import Any

import torch

from tileway.measure.cases import Cases
from tileway.measure.families.draft import benchmarks, shapes, smoke

_META = torch.device("meta")


def _attention(dtype: torch.dtype, _head_dim: int, seq: int) -> dict[str, Any]:
    return shapes.attention([seq - 1], benchmarks.TOKENS, benchmarks.HEADS, _META, dtype)


def _markov(dtype: torch.dtype, _head_dim: int, _seq: int) -> dict[str, Any]:
    return shapes.markov(1, benchmarks.VOCABULARY, _META, dtype)


CASES = {
    "draft_attention": Cases(_attention, smoke.DRAFT_ATTENTION, benchmarks.draft_attention),
    "markov_logits": Cases(_markov, smoke.MARKOV_LOGITS, benchmarks.markov_logits),
}
