"""Random calls of the decode family."""

import math
from functools import wraps

import torch

from support import decode
from support.routes import DEVICE
from support.stress import rules
from support.stress.guard import REGULAR
from support.stress.trial import Trial
from support.tensors import coins
from tileway.ops.decode.routes import MLA


class Cached(Trial):
    """A call that may write to its cache. Its results are those of a call on a cache that the oracle wrote."""

    def counterpart(self, _results):
        return decode.by_hand(self.sample) if "k_new" in self.sample.inputs else self.sample

    def placed(self, place):
        """After each call, a right value in the cache gets its old bits back, and a wrong one their inverse."""
        placed = super().placed(place)
        if "k_new" not in placed.inputs:
            return placed
        before, after = self.sample.inputs, self.counterpart(None).inputs
        names = "k" if before["k"].data_ptr() == before["v"].data_ptr() else "kv"

        @wraps(placed.function)
        def undone(**arguments):
            results = placed.function(**arguments)
            for name in names:
                cache, old = _bits(arguments[name]), _bits(before[name])
                cache.copy_(old.where(cache == _bits(after[name]), ~old))
            return results

        return placed.wrapped(lambda _: undone)


def _bits(x):
    return x.view(torch.uint8 if x.itemsize == 1 else torch.int16)


class SharedCache(Cached):
    """MLA's usual form: `v` is the first channels of `k`, wherever that lies."""

    def placed(self, place):
        return _sharing(super().placed(place))


def _sharing(sample):
    return sample.given(v=sample.inputs["k"][..., : MLA[1]])


def attention(dice):
    if dice.chance(0.2):
        return _latent(dice)
    series, padded = dice.series, [dice.variant(usual, 8 * dice.randint(3, 31)) for usual in (72, 192)]
    dim, page = series.among(64, 64, 128, 128, 256, 512, *padded), series.among(None, None, 1, 16, dice.size(300))
    sample = _call(dice, dim, page, dtype=series.half(), **series.some(0.3, cache=decode.FP8, transposed=True))
    # If the head size is an odd multiple of 8, one kernel takes all strides that are multiples of 8.
    return Cached(sample, _rule, multiple=math.gcd(dim, REGULAR) if dice.is_in_series else None)


def _latent(dice):
    """MLA, which has no cubin. A GPU compiles four kernels: paged and shared or neither, in low units or tall ones."""
    (dim, width), is_shared = MLA, dice.chance(0.6)
    is_paged = dice.variant(is_shared, not is_shared)
    sample = _call(
        dice,
        dim,
        dice.among(1, 16, 64, dice.size(300)) if is_paged else None,
        cache=dice.variant(None, decode.FP8),
        dtype=dice.variant(torch.bfloat16, torch.float16),
        transposed=dice.variant(False, True),
    )
    if "v_new" in sample.inputs:
        sample = sample.given(v_new=sample.inputs["v_new"][..., :width])
    multiple = None if dice.has_variants else REGULAR
    if is_shared:
        return SharedCache(_sharing(sample), _rule, multiple)
    return Cached(sample.given(v=sample.inputs["v"][..., :width]), _rule, multiple)


def _call(dice, dim, page, *, dtype, **cache):
    batch, kv_heads = dice.size(6, small=2), dice.size(4, small=2)
    group, tokens = (
        dice.size(dice.among(8, 8, 128 // kv_heads), small=7),
        dice.among(1, dice.size(dice.among(16, 16, 70), small=4)),
    )
    keys = dice.size(dice.among(200_000, 200_000, 1_000_000) // (batch * kv_heads * dim), small=300)
    lengths = dice.among(None, *[[dice.among(keys, dice.size(keys, 0), dice.size(keys)) for _ in range(batch)]] * 4)
    if page and lengths is None:  # Every page then counts in full.
        keys += -keys % page
    factors = 0.6, torch.tensor([1.3], device=DEVICE), torch.tensor(0.5, device=DEVICE).half()
    factors += tuple(decode.head_scales(kv_heads, dice.floating()).values())
    options = dice.some(
        0.3,
        starts=[dice.size(keys, 0) for _ in range(batch)],
        q_lengths=[dice.size(tokens, 0) for _ in range(batch)],
        window=dice.size(keys + 9),
        softcap=dice.among(1.5, 30),
        sinks=_sinks(dice, group * kv_heads, dtype),
        k_scale=dice.choice(factors),
        v_scale=dice.choice(factors),
    )
    sample = decode.attention(
        keys,
        lengths,
        batch=batch,
        tokens=tokens,
        heads=(group * kv_heads, kv_heads),
        dim=dim,
        page=page,
        append=dice.series.chance(),
        dtype=dtype,
        index=dice.index(),
        scale=dice.scale(dim),
        **cache,
        **options,
    )
    return sample.given(return_lse=dice.chance(0.8))


def _sinks(dice, heads, dtype):
    """Some heads may have none."""
    logits = decode.logits(heads, dice.among(torch.float32, dtype))
    return logits.masked_fill(coins(heads, chance=dice.among(0, 0.4)), -math.inf)


def merging(dice):
    heads, dim = dice.size(9), dice.among(64, 128, 512, dice.variant(8 * dice.size(40), dice.size(300)))
    dtype = dice.variant(dice.half(), dice.half(), torch.float32)
    sample = decode.merging(
        dice.size(40, small=5),
        batch=dice.size(3),
        tokens=dice.size(5),
        heads=heads,
        dim=dim,
        dtype=dtype,
        **dice.some(sinks=_sinks(dice, heads, dtype)),
    )
    outs, lses = sample.inputs["outs"], sample.options["lses"]
    is_empty = coins(*lses.shape, chance=dice.among(0, 0.3, 0.9))
    emptied = {"outs": outs.masked_fill(is_empty[..., None], math.nan), "lses": lses.masked_fill(is_empty, -math.inf)}
    return Trial(sample.given(**emptied), _rule)


def _rule(results, expected):
    lse = {"lse": rules.lse(results["out1"], expected["out1"])} if "out1" in expected else {}
    return rules.rounded_once(results, {"out": expected["out"]}) | lse


CALLS = {"decode_attention": (attention, 17), "merge_attention": (merging, 3)}
