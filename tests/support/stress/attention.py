"""Random calls of `attention`."""

from dataclasses import replace

import torch

import tileway
from support import attention, int8, sparsity
from support.routes import DEVICE
from support.stress import rules
from support.stress.trial import Trial
from support.tensors import coins
from tileway.measure.families.attention import oracle


class WithOurBlocks(Trial):
    """Routes may group differently, so the oracle gives the expected output from the blocks that were returned."""

    def counterpart(self, results):
        def plain(q, k, v, scale, **_):
            wide = (x.to(torch.promote_types(x.dtype, torch.float32)) for x in (q, k, v))
            return oracle.sparse_attention(*wide, _blocks(results), scale=scale).to(q.dtype)

        return replace(self.sample, function=plain, plain=plain)


def _blocks(results):
    return tileway.Blocks(results["out1"], results["out2"], results["out3"])


def in_either_precision(dice, sample):
    """The call or its 8-bit form, and the rule that judges it."""
    return (int8.quantized(sample), rules.int8_attention) if dice.chance(0.4) else (sample, rules.attention)


def any_call(dice):
    batch, kv_heads, group, dim = dice.size(3, small=2), dice.size(3, small=1), dice.size(5, small=2), dice.engine_dim()
    queries = dice.size(min(600_000 // (batch * kv_heads * group * dim), 2600), small=70)
    keys = dice.size(dice.among(300, 2600), small=150)
    is_sparse, exact = dice.chance(), {}
    if is_sparse and dice.chance():
        keys, prefix = queries, dice.among(0, dice.size(queries, 0), dice.size(queries // 4, 0))
        exact = {"prefix": prefix, "suffix": dice.among(0, dice.size(queries - prefix, 0))}
    options = {"batch": batch, "heads": (group * kv_heads, kv_heads), "dim": dim, "dtype": dice.half()}
    sample = attention.dense(queries, keys, scale=dice.scale(dim), **options, **exact)
    if dice.chance(0.6):
        sample = attention.behind(_key_mask(dice, dice.among(1, batch), keys), sample)
    sample, judge = in_either_precision(dice, sample)
    if not is_sparse:
        return Trial(sample, judge)
    sample = sample.given(sparsity=dice.among(0.5, 0.7, 0.8, 0.9, dice.randint(1, 999) / 1000), return_blocks=True)

    def rule(results, expected):
        faults = sparsity.faults(sample, _blocks(results))
        return judge(results, expected) | {name: 2.0 * x for name, x in faults.items()}

    return WithOurBlocks(sample, rule)


def _key_mask(dice, rows, keys):
    """Each row is one run of keys, or has a density of its own. Some rows are empty, and some are full."""
    if dice.chance():
        return coins(rows, keys, chance=1.4 * torch.rand(rows, 1) - 0.2)
    ends = torch.tensor([sorted([dice.among(0, dice.size(keys, 0)), dice.size(keys, 0)]) for _ in range(rows)])
    return ((torch.arange(keys) >= ends[:, :1]) & (torch.arange(keys) < ends[:, 1:])).to(DEVICE)


CALLS = {"attention": (any_call, 1)}
