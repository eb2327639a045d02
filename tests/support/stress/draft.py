"""Random calls of the draft family."""

from functools import partial

import torch

from support import draft
from support.stress import rules
from support.stress.guard import REGULAR
from support.stress.trial import Trial


def attention(dice):
    batch = dice.size(dice.among(4, 4, 4, 4, 4, 24), small=2)
    lasts = [dice.size(dice.among(130, 300, 5_000_000), 0) - 1 for _ in range(batch)]
    los = [last + 1 - dice.among(draft.WINDOW, dice.size(200, 0)) for last in lasts]
    sample = draft.attention(
        lasts,
        los=los,
        tokens=dice.size(8, small=3),
        heads=dice.size(64, small=9),
        holes=dice.among(0, 0, 0.1, 0.9),
        dtype=dice.half(),
        index=dice.index(),
        scale=dice.scale(draft.DIM),
    )
    return Trial(sample, _follows, multiple=REGULAR if dice.is_in_series else None)


def _follows(results, expected):
    """Each side may miss the oracle's bits in 1% of bf16 values, and one flipped weight can move half a row.

    The steps of fp16 are finer, so it misses as many times more often, and by as much less.
    """
    out, truth = results["out"], expected["out"]
    moved, fineness = (out != truth).float().mean(3), torch.finfo(torch.bfloat16).eps / torch.finfo(out.dtype).eps
    allowed = 0.02 * fineness * moved.numel() + 3
    return {"out": rules.rows(out, truth, 1e-2 / fineness), "the order of rounding": moved.sum() / allowed}


def markov(dice):
    batch, vocabulary = dice.size(dice.among(8, 130), small=20), dice.size(dice.among(600, 600, 5000), small=300)
    sample = draft.markov(batch, vocabulary, entries=dice.size(60), index=dice.index())
    sample = sample.mapped(partial(torch.Tensor.to, dtype=dice.half()))
    return Trial(sample.wrapped(_in_place) if dice.chance(0.25) else sample, rules.same_bits)


def _in_place(function):
    """`out` may be `base`. That is a copy, since the guard lets no argument change."""

    def call(base, **others):
        copy = torch.empty_like(base).copy_(base)
        return function(copy, **others, out=copy).contiguous()

    return call


CALLS = {"draft_attention": (attention, 13), "markov_logits": (markov, 7)}
