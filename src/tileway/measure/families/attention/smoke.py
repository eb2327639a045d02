"""The smoke checks of `attention`: two ragged lengths, grouped heads and hidden keys, in both precisions."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

import tileway
from tileway.measure.accuracy import Deviation, against_int8_bound, against_plain
from tileway.measure.cases import Check
from tileway.measure.families.attention import oracle

BATCH, QUERIES, KEYS, HEADS, KV_HEADS = 2, 200, 333, 4, 2


def _inputs(dtype: torch.dtype, head_dim: int, device: torch.device) -> dict[str, Tensor]:
    shapes = {"q": (QUERIES, HEADS), "k": (KEYS, KV_HEADS), "v": (KEYS, KV_HEADS)}
    return {name: torch.randn(BATCH, *shape, head_dim).to(device, dtype) for name, shape in shapes.items()}


def _attention(dtype: torch.dtype, head_dim: int, is_masked: bool, device: torch.device) -> list[Deviation]:
    inputs = _inputs(dtype, head_dim, device)
    if is_masked:
        key_mask = inputs["key_mask"] = (torch.rand(BATCH, KEYS) < 0.7).to(device)
        for name in "kv":
            inputs[name][~key_mask] = math.nan
    return [
        *against_plain(tileway.attention, oracle.attention, inputs, backward=False),
        *against_int8_bound(tileway.attention, oracle.attention, inputs),
    ]


ATTENTION = [
    Check("bfloat16, head size 128", partial(_attention, torch.bfloat16, 128, False)),
    Check("float16, head size 64, key mask", partial(_attention, torch.float16, 64, True)),
]
