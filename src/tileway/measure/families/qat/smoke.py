"""The family's smoke checks: small, ragged, forward and backward."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

import tileway
from tileway.measure.accuracy import Deviation, against_limits, against_truth
from tileway.measure.cases import Check
from tileway.measure.families.qat import oracle

BATCH, HEADS = 2, 2
# Plain PyTorch in 16 bits rounds so many weights the other way that it errs by 3 to 4%: too loose a yardstick.
# dv's limit is wider because its weights are recomputed, and those on a rounding edge flip. `out1` is lse.
LIMITS = {"out": 8e-3, "out1": 1e-3, "dq": 8e-3, "dk": 8e-3, "dv": 4e-2}


@dataclass(frozen=True)
class Variant:
    """One kind of call."""

    lengths: tuple[int, int]
    dtype: torch.dtype = torch.bfloat16
    head_dim: int = 128
    kv_tile: int = 128
    dv: str = "row_max"
    causal: bool = False

    def __str__(self) -> str:
        shape = f"{'causal ' if self.causal else ''}{self.lengths[0]} by {self.lengths[1]}"
        return f"{_name(self.dtype)}, head size {self.head_dim}, {shape}, kv_tile {self.kv_tile}, {self.dv}"


# Each dtype, head size and kv_tile costs Triton a round of compilations, so this is not every combination.
VARIANTS = (
    Variant((200, 333)),
    Variant((257, 257), dv="normalized"),
    Variant((130, 97), head_dim=64, kv_tile=64),
    Variant((200, 200), torch.float16, head_dim=64, kv_tile=32, causal=True),
)


def bits(x: Tensor) -> Tensor:
    """What equal results share: the sign of a zero counts, and the payload of a NaN does not."""
    return x.float().masked_fill(x.isnan(), math.nan).view(torch.int32)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _attention(variant: Variant, device: torch.device) -> list[Deviation]:
    queries, keys = variant.lengths
    inputs = {
        name: torch.randn(BATCH, tokens, HEADS, variant.head_dim).to(device, variant.dtype)
        for name, tokens in (("q", queries), ("k", keys), ("v", keys))
    }
    ours, truth = (
        partial(function, causal=variant.causal, kv_tile=variant.kv_tile, dv=variant.dv, return_lse=True)
        for function in (tileway.qat_attention, oracle.qat_attention)
    )
    # A forward that makes no second output is another kernel.
    inference, _ = against_limits(ours, truth, inputs, LIMITS, backward=False)
    return [replace(inference, name="out without grad"), *against_limits(ours, truth, inputs, LIMITS)]


def _quantize(dtype: torch.dtype, columns: int, device: torch.device) -> list[Deviation]:
    x = torch.randn(BATCH, 32, HEADS, columns) * 2.0 ** torch.arange(-18, 14)[:, None, None]  # Every scale.
    x[0, 0, 0, 0], x[0, 1, 0, 0] = math.nan, -math.inf
    x = x.to(dtype)
    result = tileway.nvfp4_fake_quantize(x.to(device))
    return [against_truth("the bits", bits(result), bits(oracle.nvfp4_fake_quantize(x)), 0)]


QAT_ATTENTION = [Check(str(variant), partial(_attention, variant)) for variant in VARIANTS]
NVFP4_FAKE_QUANTIZE = [
    Check(f"{_name(dtype)}, rows of {columns}", partial(_quantize, dtype, columns))
    for dtype, columns in ((torch.bfloat16, 128), (torch.float16, 37))
]
