"""The family's smoke checks: small and ragged, with NaN in the cache that no query sees."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tileway
from tileway.measure.accuracy import Deviation, against_plain, against_truth
from tileway.measure.cases import Check
from tileway.measure.families.decode import oracle
from tileway.ops.decode.arguments import FP8

CAPACITY, PAGE_SIZE = 1200, 16
LENGTHS = (1187, 70, 0)  # The first takes split-KV, the second does not, and the third is a padding row.


def _inputs(tokens: int, heads: int, kv_heads: int, dim: int, dtype: torch.dtype) -> dict[str, Tensor]:
    lengths = torch.tensor(LENGTHS, dtype=torch.int32)
    is_stale = (torch.arange(CAPACITY) >= lengths[:, None])[..., None, None]
    k, v = (torch.randn(len(LENGTHS), CAPACITY, kv_heads, dim).masked_fill(is_stale, math.nan) for _ in range(2))
    q = torch.randn(len(LENGTHS), tokens, heads, dim)
    return {"q": q.to(dtype), "k": k.to(dtype), "v": v.to(dtype), "lengths": lengths}


def _judge(inputs: dict[str, Tensor], device: torch.device, **options: Any) -> list[Deviation]:
    ours, truth = (
        partial(function, return_lse=True, **options)
        for function in (tileway.decode_attention, oracle.decode_attention)
    )
    return against_plain(ours, truth, {name: x.to(device) for name, x in inputs.items()}, backward=False)


def _grouped(device: torch.device) -> list[Deviation]:
    return _judge(_inputs(1, 8, 2, 128, torch.bfloat16), device)


def _transposed(device: torch.device) -> list[Deviation]:
    inputs = _inputs(3, 5, 1, 64, torch.float16)
    inputs["v"] = inputs["v"].permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    extras = {"starts": torch.tensor([0, 9, 0]), "sinks": torch.randn(5) + 4}
    return _judge(inputs | extras, device, window=700, softcap=2.0)


def _paged(device: torch.device) -> list[Deviation]:
    inputs, order = _inputs(2, 6, 2, 256, torch.bfloat16), torch.randperm(len(LENGTHS) * CAPACITY // PAGE_SIZE)
    pools = {name: inputs[name].view(-1, PAGE_SIZE, 2, 256)[order].to(FP8) for name in "kv"}
    table = order.argsort().view(len(LENGTHS), -1)
    return _judge({**inputs, **pools, "page_table": table}, device, k_scale=0.5, v_scale=2.0)


def _appending(device: torch.device) -> list[Deviation]:
    inputs = _inputs(17, 4, 2, 96, torch.bfloat16)
    k, v, written_k, written_v = (inputs[name].to(FP8).to(device) for name in "kvkv")
    q, k_new, v_new = (x.to(device) for x in (inputs["q"], *torch.randn(2, len(LENGTHS), 17, 2, 96).bfloat16()))
    options: dict[str, Any] = {"lengths": inputs["lengths"].to(device), "v_scale": 0.5}
    options |= {"q_lengths": torch.tensor([17, 3, 17], device=device), "k_scale": torch.tensor([0.3, 2], device=device)}
    oracle.append(written_k, written_v, k_new, v_new, **options)
    ours = partial(tileway.decode_attention, k=k, v=v, k_new=k_new, v_new=v_new, return_lse=True, **options)
    truth = partial(oracle.decode_attention, k=written_k, v=written_v, return_lse=True, **options)
    deviations = against_plain(ours, truth, {"q": q}, backward=False)
    for name, (cache, expected) in {"k": (k, written_k), "v": (v, written_v)}.items():
        deviations.append(against_truth(name, cache.view(torch.uint8), expected.view(torch.uint8), 0))
    return deviations


def _latent(device: torch.device) -> list[Deviation]:
    inputs = {name: x.to(device) for name, x in _inputs(1, 16, 1, 576, torch.bfloat16).items()}
    return _judge({**inputs, "v": inputs["k"][..., :512]}, device)


def _merge(device: torch.device) -> list[Deviation]:
    outs, lses = torch.randn(3, 2, 2, 5, 128).bfloat16(), torch.randn(3, 2, 2, 5)
    outs[1, 0], lses[1, 0] = math.nan, -math.inf
    inputs = {"outs": outs.to(device), "lses": lses.to(device), "sinks": torch.randn(5).to(device)}
    return against_plain(tileway.merge_attention, oracle.merge_attention, inputs, backward=False)


DECODE_ATTENTION = [
    Check("bfloat16, 8/2 heads of 128", _grouped),
    Check("float16, 3 tokens, 5/1 heads of 64, v transposed, starts, window, sinks, softcap", _transposed),
    Check("fp8 cache in pages of 16, 2 tokens, 6/2 heads of 256", _paged),
    Check("k_new and v_new into an fp8 cache, up to 17 tokens, 4/2 heads of 96", _appending),
    Check("MLA", _latent),
]
MERGE_ATTENTION = [Check("bfloat16, 3 parts, one empty, sinks", _merge)]
