"""Samples of the draft family. Ring entries that a request may not see hold NaN."""

import math
from functools import partial

import torch

import tileway
from support.routes import DEVICE
from support.sample import Sample
from support.tensors import indices, noise
from tileway.measure.families.draft import oracle

WINDOW, DIM, RANK = 128, 512, 256


def attention(
    lasts=(62, 300),
    *,
    los=None,
    tokens=5,
    heads=16,
    holes=0,
    dtype=torch.bfloat16,
    index=torch.int32,
    times=1,
    stale=math.nan,
    **options,
):
    """A call of `draft_attention` on shuffled slots. A share `holes` of the entries is empty, too old or too new."""
    los = los or [max(last + 1 - WINDOW, 0) for last in lasts]
    slots = torch.randperm(len(lasts) + 2)[: len(lasts)].tolist()
    positions = torch.full((len(lasts) + 2, WINDOW), -1)
    hidden = torch.ones_like(positions, dtype=torch.bool)
    for slot, lo, last in zip(slots, los, lasts, strict=True):
        held = torch.arange(max(last + 1 - WINDOW, 0), last + 1)
        wrong = torch.stack([torch.full_like(held, -1), (held - WINDOW).clamp(min=-1), held + WINDOW])
        wrong = wrong[torch.randint(3, held.shape), torch.arange(len(held))]
        positions[slot, held % WINDOW] = torch.where(torch.rand(len(held)) < holes, wrong, held)
        hidden[slot] = (positions[slot] < max(lo, 0)) | (positions[slot] > last)
    inputs = {
        "q": noise(len(lasts), tokens, heads, DIM, dtype=dtype, times=times),
        "ring": noise(*positions.shape, DIM, dtype=dtype).masked_fill(hidden[..., None].to(DEVICE), stale),
        "block": noise(len(lasts), tokens, DIM, dtype=dtype),
    }
    ranges = {"positions": positions.tolist(), "slots": slots, "lo": los, "last": lasts}
    options |= {name: indices(x, index) for name, x in ranges.items()}
    options.setdefault("sinks", noise(heads, dtype=torch.float32, times=2))
    return Sample(tileway.draft_attention, partial(_oracle, dtype), inputs, options, False)


def _oracle(dtype, q, **others):
    """The oracle always runs in float64, and takes q's dtype for that of its two roundings."""
    return oracle.draft_attention(q.to(dtype), **others)


def markov(batch=3, vocabulary=333, *, entries=50, index=torch.int32):
    """A call of `markov_logits` on small integers, where every order of summing gives the same sum."""
    inputs = {
        name: noise(rows, RANK, times=4).round() for name, rows in {"embed": entries, "weight": vocabulary}.items()
    }
    prev = indices(torch.randint(entries, (batch,)).tolist(), index)
    options = {"base": noise(batch, vocabulary, dtype=torch.float32), "prev": prev}
    return Sample(tileway.markov_logits, oracle.markov_logits, inputs, options, False)


def assert_follows(out, truth):
    """The oracle's bits in 99% of the outputs, and their neighbours in the rest.

    One weight that rounds the other way can move half of its row, so this needs a hundred rows or more.
    """
    out, truth = out.cpu(), truth.cpu()
    eps = torch.finfo(torch.bfloat16).eps
    torch.testing.assert_close(out, truth, rtol=eps, atol=eps / 2 * truth.abs().max().item())
    assert (out == truth).double().mean() >= 0.99


def assert_right(sample):
    assert_follows(sample(), sample.truth())


def assert_exact(sample):
    torch.testing.assert_close(sample(), sample.truth().float(), rtol=0, atol=0)


def _drafting(batch=2, heads=2):
    return attention(torch.randint(-1, 300, (batch,)).tolist(), heads=8 * heads, stale=1)  # for an expanded ring


SAMPLES = {"draft_attention": _drafting, "markov_logits": lambda batch=2, heads=2: markov(batch, 100 * heads + 33)}
