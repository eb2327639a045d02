"""Random calls of the draft family."""

from support import draft
from support.stress import rules
from support.stress.trial import Trial


def attention(dice):
    batch = dice.size(dice.among(4, 4, 4, 4, 4, 24), small=2)
    lasts = [dice.size(dice.among(130, 300, 5_000_000), 0) - 1 for _ in range(batch)]
    los = [last + 1 - dice.among(draft.WINDOW, dice.size(200, 0)) for last in lasts]
    sample = draft.attention(
        lasts, los=los, tokens=dice.size(8, small=3), heads=dice.size(64, small=9), holes=dice.among(0, 0, 0.1, 0.9),
        index=dice.index(), scale=dice.scale(draft.DIM),
    )  # fmt: skip
    return Trial(sample, _follows)


def _follows(results, expected):
    """Each side may miss the recurrence's bits in 1% of the values, and one flipped weight can move half a row."""
    out, truth = results["out"], expected["out"]
    moved = (out != truth).float().mean(3)
    return {"out": rules.rows(out, truth, 1e-2), "the order of rounding": moved.sum() / (0.02 * moved.numel() + 3)}


def markov(dice):
    batch, vocabulary = dice.size(dice.among(8, 130), small=20), dice.size(dice.among(600, 600, 5000), small=300)
    sample = draft.markov(batch, vocabulary, entries=dice.size(60), index=dice.index())
    return Trial(sample, rules.same_bits)


CALLS = {"draft_attention": (attention, 13), "markov_logits": (markov, 7)}
