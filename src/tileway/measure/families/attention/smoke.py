"""The smoke checks of `attention`: ragged lengths, grouped heads, hidden keys and sparsity, in both precisions."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

import tileway
from tileway.measure.accuracy import Deviation, Function, against_int8_bound, against_plain, against_truth
from tileway.measure.cases import Check
from tileway.measure.families.attention import oracle

BATCH, QUERIES, KEYS, HEADS, KV_HEADS = 2, 200, 333, 4, 2


def _inputs(
    dtype: torch.dtype, head_dim: int, is_masked: bool, device: torch.device, batch: int = BATCH, queries: int = QUERIES
) -> dict[str, Tensor]:
    shapes = {"q": (queries, HEADS), "k": (KEYS, KV_HEADS), "v": (KEYS, KV_HEADS)}
    inputs = {name: torch.randn(batch, *shape, head_dim).to(device, dtype) for name, shape in shapes.items()}
    if is_masked:
        key_mask = inputs["key_mask"] = (torch.rand(batch, KEYS) < 0.7).to(device)
        for name in "kv":
            inputs[name][~key_mask] = math.nan
    return inputs


def _attention(dtype: torch.dtype, head_dim: int, is_masked: bool, device: torch.device) -> list[Deviation]:
    inputs = _inputs(dtype, head_dim, is_masked, device)
    return [
        *against_plain(tileway.attention, oracle.attention, inputs, backward=False),
        *against_int8_bound(tileway.attention, oracle.attention, inputs),
    ]


def _sparse(dtype: torch.dtype, head_dim: int, has_text: bool, device: torch.device) -> list[Deviation]:
    """Each precision is judged given the blocks that it returns, which must be as many as the sparsity says."""
    inputs = _inputs(dtype, head_dim, has_text, device, batch=1, queries=KEYS if has_text else QUERIES)
    q, k, v, key_mask = inputs["q"], inputs["k"], inputs["v"], inputs.pop("key_mask", None)
    prefix, suffix = (20, 7) if has_text else (0, 0)

    def given_its_blocks(precision: str) -> tuple[Function, Function, Tensor]:
        out, blocks = tileway.attention(
            q,
            k,
            v,
            key_mask=key_mask,
            precision=precision,
            sparsity=0.7,
            prefix=prefix,
            suffix=suffix,
            return_blocks=True,
        )
        return lambda **_: out, partial(oracle.sparse_attention, blocks=blocks), blocks.mask

    (ours, plain, mask), (ours_in_int8, plain_in_int8, _) = given_its_blocks("full"), given_its_blocks("int8")
    counts = mask[:, :, -1].sum(2)  # of 6 ordinary blocks, or of 5 beside the text's
    return [
        *against_plain(ours, plain, inputs, backward=False),
        *against_int8_bound(ours_in_int8, plain_in_int8, inputs),
        against_truth("the count of blocks", counts, torch.full_like(counts, 3 if has_text else 2), 0),
    ]


ATTENTION = [
    Check("bfloat16, head size 128", partial(_attention, torch.bfloat16, 128, False)),
    Check("float16, head size 64, key mask", partial(_attention, torch.float16, 64, True)),
    Check("bfloat16, head size 128, sparsity", partial(_sparse, torch.bfloat16, 128, False)),
    Check("float16, head size 64, sparsity, prefix and key mask", partial(_sparse, torch.float16, 64, True)),
]
