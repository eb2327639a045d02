"""The family's smoke checks: against the oracle's online softmax, with NaN in the ring's hidden entries."""

from __future__ import annotations

import math
from functools import partial

import torch

import tileway
from tileway.measure.accuracy import Deviation, against_truth
from tileway.measure.cases import Check
from tileway.measure.families.draft import oracle, shapes

LASTS = (-1, 1, 62, 64, 127, 200, 900_000)
WRONG = 5e-4  # The right order of rounding errs by under 2e-4, and any other by about 2e-3.


def _attention(tokens: int, heads: int, device: torch.device) -> list[Deviation]:
    tensors = shapes.attention(LASTS, tokens, heads, device)
    tensors["ring"][tensors["positions"] < 0] = math.nan
    tensors["lo"][-1] += 70
    return [against_truth("out", tileway.draft_attention(**tensors), oracle.draft_attention(**tensors), WRONG)]


def _markov(device: torch.device) -> list[Deviation]:
    tensors = shapes.markov(9, 1003, device)
    tensors |= {name: (4 * tensors[name]).round() for name in ("embed", "weight")}  # Their sums are exact in fp32.
    return [against_truth("out", tileway.markov_logits(**tensors), oracle.markov_logits(**tensors), 0)]


DRAFT_ATTENTION = [
    Check(f"{tokens} tokens, {heads} heads", partial(_attention, tokens, heads)) for tokens, heads in ((5, 32), (7, 8))
]
MARKOV_LOGITS = [Check("small integers, 9 by 1003", _markov)]
