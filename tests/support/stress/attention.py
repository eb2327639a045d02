"""Random calls of `attention`."""

import torch

from support import attention, int8
from support.routes import DEVICE
from support.stress import rules
from support.stress.trial import Trial
from support.tensors import coins


def in_either_precision(dice, sample):
    """The call or its 8-bit form, and the rule that judges it."""
    return (int8.quantized(sample), rules.int8_attention) if dice.chance(0.4) else (sample, rules.attention)


def dense(dice):
    batch, kv_heads, group, dim = dice.size(3, small=2), dice.size(3, small=1), dice.size(5, small=2), dice.engine_dim()
    queries = dice.size(min(600_000 // (batch * kv_heads * group * dim), 2600), small=70)
    keys = dice.size(dice.among(300, 2600), small=150)
    options = {"batch": batch, "heads": (group * kv_heads, kv_heads), "dim": dim, "dtype": dice.half()}
    sample = attention.dense(queries, keys, scale=dice.scale(dim), **options)
    if dice.chance(0.6):
        sample = attention.behind(_key_mask(dice, dice.among(1, batch), keys), sample)
    return Trial(*in_either_precision(dice, sample))


def _key_mask(dice, rows, keys):
    """Each row is one run of keys, or has a density of its own. Some rows are empty, and some are full."""
    if dice.chance():
        return coins(rows, keys, chance=1.4 * torch.rand(rows, 1) - 0.2)
    ends = torch.tensor([sorted([dice.among(0, dice.size(keys, 0)), dice.size(keys, 0)]) for _ in range(rows)])
    return ((torch.arange(keys) >= ends[:, :1]) & (torch.arange(keys) < ends[:, 1:])).to(DEVICE)


CALLS = {"attention": (dense, 1)}
