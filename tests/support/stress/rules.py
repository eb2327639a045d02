"""Judging a call row by row, so that one wrong row among thousands shows.

A rule takes a call's results and the expected ones. It gives each row's error over its limit, by name.
"""

import math

import torch

from support.stress.dice import LARGEST_SCALE
from tileway.measure.accuracy import INT8_ON_NOISE
from tileway.measure.families.qat.smoke import bits


def rows(result, expected, limit, *, floor=0.05, beside=None, slack=0):
    """A row may err by `limit` times its size, plus `slack`.

    Its size is at least `floor` times that of an average row, and at least that of the same row of `beside`.
    """
    result, expected = result.float(), expected.float()
    size = expected.norm(dim=-1)
    size = size.maximum(floor * size.square().mean().sqrt())
    if beside is not None:
        size = size.maximum(beside.float().norm(dim=-1))
    least = 2**-24 * math.sqrt(expected.shape[-1])  # the spacing of fp16's smallest numbers
    return (result - expected).norm(dim=-1) / (limit * size + slack + least)


def lse(result, expected, limit=1e-3):
    return torch.where(result == expected, 0, (result - expected).abs() / limit)


def same_bits(results, expected):
    def raw(x):
        return x.view(torch.uint8) if x.dtype == torch.bool else bits(x)

    return {name: 2.0 * (raw(results[name]) != raw(x)) for name, x in expected.items()}


def rounded_once(results, expected):
    """Two results that are each rounded once differ by at most one step in every value."""
    return {
        name: rows(results[name], x, max(torch.finfo(results[name].dtype).eps, 1e-5)) for name, x in expected.items()
    }


def attention(results, expected, slacks=None):
    """Weights are rounded to 16 bits. The terms of dq and dk can cancel, and are as large as those of out and dv."""
    limit = 2e-2 if results["out"].dtype == torch.bfloat16 else 4e-3
    terms = {"dq": expected["out"], "dk": expected.get("dv")}

    def judge(name, x):
        if name == "out1":
            return lse(results[name], x)
        factor, slack = 2 if name in terms else 1, (slacks or {}).get(name, 0)
        return rows(results[name], x, factor * limit, beside=terms.get(name), slack=slack)

    return {name: judge(name, x) for name, x in expected.items()}


def int8_attention(results, expected):
    """For normal noise under a scale from `Dice.scale`, since the error of an 8-bit score grows with the score's size.

    A row and its error are both sums of independent terms. So the square of their ratio, over its mean, has an F
    distribution. At the smallest head size, 24, that passes 4² less than once in 10⁸ rows.

    At worst an `lse` is one key's. Rounding values of up to 4 to 127 steps adds noise to q and to k, and the score may
    be six deviations off. An FP8 weight may be off by another 2⁻⁴.
    """
    deviation = LARGEST_SCALE * math.sqrt(2) * 4 / 127 / math.sqrt(12)
    ratios = {"out": rows(results["out"], expected["out"], 4 * INT8_ON_NOISE)}
    if "out1" in expected:
        ratios["out1"] = lse(results["out1"], expected["out1"], 6 * deviation + 2**-4)
    return ratios
