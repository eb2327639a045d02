"""Random calls of the decode family."""

import math

import torch

from support import decode
from support.routes import DEVICE
from support.stress import rules
from support.stress.trial import Trial
from support.tensors import coins


def attention(dice):
    batch, kv_heads, dim = dice.size(6, small=2), dice.size(4, small=2), dice.among(64, 64, 128, 128, 256, 512)
    group, tokens = dice.size(dice.among(8, 8, 128 // kv_heads), small=7), dice.among(1, dice.size(16, small=4))
    keys = dice.size(dice.among(200_000, 200_000, 1_000_000) // (batch * kv_heads * dim), small=300)
    lengths = dice.among(None, *[[dice.among(keys, dice.size(keys, 0), dice.size(keys)) for _ in range(batch)]] * 4)
    page = dice.among(None, None, 1, 16, dice.size(300))
    if page and lengths is None:  # every page then counts in full
        keys += -keys % page
    dtype, factors = dice.half(), (0.6, torch.tensor([1.3], device=DEVICE), torch.tensor(0.5, device=DEVICE).half())
    options = dice.some(
        0.3, starts=[dice.size(keys, 0) for _ in range(batch)], window=dice.size(keys + 9), softcap=dice.among(1.5, 30),
        sinks=decode.logits(group * kv_heads, dice.among(torch.float32, dtype)), cache=decode.FP8, transposed=True,
        k_scale=dice.choice(factors), v_scale=dice.choice(factors),
    )  # fmt: skip
    sample = decode.attention(
        keys, lengths, batch=batch, tokens=tokens, heads=(group * kv_heads, kv_heads), dim=dim, page=page, dtype=dtype,
        index=dice.index(), scale=dice.scale(dim), **options,
    )  # fmt: skip
    return Trial(sample, _rule)


def merging(dice):
    heads, dim = dice.size(9), dice.among(64, 128, 512, 8 * dice.size(40))
    sample = decode.merging(
        dice.size(40, small=5), batch=dice.size(3), tokens=dice.size(5), heads=heads, dim=dim, dtype=dice.half(),
        **dice.some(sinks=decode.logits(heads)),
    )  # fmt: skip
    outs, lses = sample.inputs["outs"], sample.options["lses"]
    is_empty = coins(*lses.shape, chance=dice.among(0, 0.3, 0.9))
    emptied = {"outs": outs.masked_fill(is_empty[..., None], math.nan), "lses": lses.masked_fill(is_empty, -math.inf)}
    return Trial(sample.given(**emptied), _rule)


def _rule(results, expected):
    return rules.rounded_once(results, {"out": expected["out"]}) | {"lse": rules.lse(results["out1"], expected["out1"])}


CALLS = {"decode_attention": (attention, 17), "merge_attention": (merging, 3)}
