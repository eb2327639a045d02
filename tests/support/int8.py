"""Samples with `precision="int8"`, and their judge."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F

import tileway
from support import attention, vsa
from support.operations import in_int8
from support.routes import DEVICE
from support.tensors import coins, indices
from tileway.measure.accuracy import INT8_ON_NOISE, against_truth, assert_accurate

LSE_LIMIT = 0.05
ROW_FACTOR = 3  # One row may err by so many times the limit of the whole.


def quantized(sample):
    """The same call in 8 bits. Its `plain` still computes exact attention."""
    return replace(in_int8(sample), plain=lambda precision, **arguments: sample.plain(**arguments))


def _blocks(**options):
    mask = coins(2, 2, 3, 6, chance=0.6)
    mask[..., 0] = True
    return vsa.attention(mask, sizes=[64, 40, 64, 17, 64, 63], **options)


# In each, the first 64 tokens are one tile, and every query has keys. Hidden keys hold NaN.
SAMPLES = {
    "attention": lambda **options: quantized(attention.masked(200, 333, **options)),
    "block_sparse_attention": lambda **options: quantized(_blocks(**options)),
    "vsa": lambda **options: quantized(vsa.layer((5, 7, 9), prefix=70, topk=5, gate=0.0, **options)),
}


def unmasked(name, q, k, v):
    """The operation's 8-bit result when every query sees every key. There must not be more queries than keys."""
    (queries, keys), blocks = (q.shape[1], k.shape[1]), math.ceil(k.shape[1] / 64)
    everything = torch.ones(1, 1, blocks, blocks, dtype=torch.bool, device=DEVICE)
    if name == "attention":
        return tileway.attention(q, k, v, precision="int8")
    if name == "vsa":
        layout = {"grid": (1, 1, keys), "tile": (1, 1, 64), "mask": everything}
        return tileway.vsa(_padded(q, keys, 0), k, v, gate=0.0, precision="int8", **layout)[:, :queries]
    rows, sizes = math.ceil(queries / 64), indices([64] * (blocks - 1) + [keys - 64 * (blocks - 1)])
    operands = _padded(q, 64 * rows, 0), _padded(k, 64 * blocks, math.nan), _padded(v, 64 * blocks, math.nan)
    out = tileway.block_sparse_attention(*operands, everything[:, :, :rows], kv_sizes=sizes, precision="int8")
    return out[:, :queries]


def _padded(x, tokens, value):
    return F.pad(x, (0, 0, 0, 0, 0, tokens - x.shape[1]), value=value)


def out_of(returned):
    return returned[0] if isinstance(returned, tuple) else returned


def assert_near(out, truth, limit):
    """Holds the whole to a relative L2 error, and each row too, so that one wrong row among thousands shows."""
    assert_accurate([against_truth("out", out, truth, limit)])
    error, size = (out.to(truth) - truth).norm(dim=-1), truth.norm(dim=-1)
    wrong = (error > ROW_FACTOR * limit * size).nonzero()
    assert not len(wrong), f"{len(wrong)} rows are wrong, first {wrong[0].tolist()}"


def assert_within(sample, limit=INT8_ON_NOISE):
    """Judges a call's output, and its `lse` if it has one, against float64."""
    returned, truth = sample(), sample.truth()
    assert out_of(returned).dtype == sample.inputs["q"].dtype
    assert_near(out_of(returned), out_of(truth), limit)
    if isinstance(returned, tuple):
        torch.testing.assert_close(returned[1].to(truth[1]), truth[1], rtol=0, atol=LSE_LIMIT)
