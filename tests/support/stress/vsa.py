"""Random calls of the VSA family."""

import math
from dataclasses import replace
from functools import partial

import torch

from support import vsa
from support.stress import rules
from support.stress.attention import in_either_precision
from support.stress.trial import Trial
from support.tensors import coins
from tileway.measure.families.vsa import oracle

TILES = ((4, 4, 4),) * 4 + ((1, 8, 8), (2, 4, 8), (1, 1, 64), (16, 2, 2), (4, 4, 8), (2, 8, 8), (4, 8, 8), (1, 16, 16))


class WithOurChoice(Trial):
    """Routes may differ at near-ties, so the other side takes the tiles that were chosen."""

    def counterpart(self, results):
        other = self.sample.given(topk=None, sparsity=None, mask=results["out1"])
        return replace(other, options={name: x for name, x in other.options.items() if name != "return_mask"})


def video_attention(dice):
    tile, (shape, room) = dice.choice(TILES), _shape(dice)
    frames = dice.size(12, small=5)
    height = dice.size(min(20, room // frames), small=5)
    grid = frames, height, dice.size(min(70, room // (frames * height)), small=6)
    prefix = tuple(dice.size(room // 4, 0, small=40) for _ in range(dice.among(0, 0, 1, 3)))
    tiles = oracle.tile_of_token(grid, tile, prefix)
    count, first = int(tiles[-1]) + 1, int(tiles[sum(prefix)])
    choice = dice.among({"topk": dice.size(count + 1)}, {"sparsity": dice.among(0, 1, dice.random(), 0.8)}, None)
    sample = vsa.layer(
        grid,
        tile=tile,
        prefix=prefix,
        gate=dice.among("tensor", "tensor", 0.0, 0.7),
        scale=dice.scale(shape["dim"]),
        **shape,
        **choice or {"mask": _mask(dice, shape, count, count)},
    )
    if len(prefix) == 1 and dice.chance():
        sample = sample.given(prefix=prefix[0])
    sample, judge = in_either_precision(dice, sample)
    if not choice and dice.chance():
        return Trial(sample, judge)

    def rule(results, expected):
        return judge(results, expected) | _judge_choice(sample, results["out1"], tiles, first)

    return WithOurChoice(sample.given(return_mask=True), rule)


def _judge_choice(sample, mask, tiles, first):
    """Each video tile takes so many tiles, and none that scores clearly less than one that it leaves."""
    options, count = sample.options, mask.shape[2]
    if "mask" in options:
        return {"the mask": 2.0 * (mask != options["mask"])}
    videos = count - first
    topk = min(options.get("topk") or max(math.ceil((1 - options["sparsity"]) * videos), 1), videos)
    shares = torch.nn.functional.normalize((torch.arange(first, count)[:, None] == tiles).float(), 1).to(mask.device)
    q, k = (shares @ sample.inputs[name].float().transpose(1, 2) for name in "qk")
    scores, chosen = q @ k.mT * math.copysign(1, options["scale"] or 1), mask[:, :, first:, first:]
    lead = scores.masked_fill(chosen, -math.inf).amax(3) - scores.masked_fill(~chosen, math.inf).amin(3)
    near_tie = 2**-8 * q.norm(dim=3) * k.norm(dim=3).amax(2, keepdim=True)  # the means are rounded to 16 bits
    wanted = torch.where(torch.arange(count, device=mask.device) < first, count, first + topk)
    is_miscounted = (mask.sum(3) != wanted) | ~mask[..., :first].all(3)
    return {"the choice": lead / near_tie, "the count of tiles": 2.0 * is_miscounted}


def attention(dice):
    block, (shape, room) = dice.among(64, 64, 128, 256), _shape(dice)
    rows, columns = (dice.size(room // block, small=128 // block + 1) for _ in range(2))
    mask, sizes = _mask(dice, shape, rows, columns), _sizes(dice, columns, block)
    sample = vsa.attention(mask, sizes=sizes, block=block, scale=dice.scale(shape["dim"]), **shape)
    is_unused = ~mask.any(2).repeat_interleave(block, 2).mT[..., None]
    stale = {name: sample.inputs[name].masked_fill(is_unused, math.nan) for name in "kv"}
    sample = _indexed(dice, sample.given(**stale, return_lse=dice.chance(0.8)), "kv_sizes")
    return Trial(*in_either_precision(dice, sample))


def mean(dice):
    block, (shape, _) = dice.among(64, 128, 256, dice.size(100)), _shape(dice)
    sizes = _sizes(dice, dice.size(6, small=2), block)
    sample = vsa.mean(sizes, block=block, **shape | {"dim": dice.among(64, 128, 8 * dice.size(20))})
    return Trial(_indexed(dice, sample, "sizes"), rules.rounded_once)


def topk(dice):
    columns, dtype = dice.size(dice.among(300, 2000, 14_000), small=300), dice.among(torch.float32, dice.half())
    sample = vsa.topk(columns, dice.size(columns + 1, 0), batch=dice.size(3, small=1), heads=dice.size(2), dtype=dtype)
    if dice.chance():
        sample = sample.mapped(torch.round)
    for value in dice.sample([math.nan, math.inf, -math.inf, -0.0], dice.randrange(4)):
        where = coins(*sample.inputs["scores"].shape, chance=dice.random() ** 2)
        sample = sample.mapped(partial(torch.masked_fill, mask=where, value=value))
    return Trial(sample, rules.same_bits)


def _shape(dice):
    """The sizes of a call, and how many tokens it has room for."""
    batch, heads, dim = dice.size(3, small=1), dice.size(5, small=2), dice.engine_dim()
    room = min(dice.among(300_000, 300_000, 800_000) // (batch * heads * dim), 2600)
    return {"batch": batch, "heads": heads, "dim": dim, "dtype": dice.half()}, max(room, 256)


def _mask(dice, shape, rows, columns):
    """Each row has a density of its own, so some are empty and some full."""
    leading = dice.among(1, shape["batch"]), dice.among(1, shape["heads"])
    return coins(*leading, rows, columns, chance=1.4 * torch.rand(*leading, rows, 1) - 0.2)


def _sizes(dice, blocks, block):
    return dice.among(None, *[[dice.among(block, dice.size(block, 0)) for _ in range(blocks)]] * 3)


def _indexed(dice, sample, name):
    sizes = sample.options[name]
    return sample if sizes is None else sample.given(**{name: sizes.to(dice.index())})


CALLS = {
    "vsa": (video_attention, 10),
    "block_sparse_attention": (attention, 6),
    "block_mean": (mean, 2),
    "topk_mask": (topk, 2),
}
