"""The `reference` route: the definition, in plain PyTorch. It never syncs."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tileway.ops.draft.interface import Attention, Markov
from tileway.ops.library import without_autocast
from tileway.ops.operands import wide

GROUP = 64  # keys: the running maximum moves once for so many, which decides how the weights are rounded
VOCABULARY_CHUNK = 16_384


def prepare_attention(_tensors: Attention, scale: float) -> Callable[[Attention], None]:
    return partial(_attend, scale)


def prepare_markov(_tensors: Markov) -> Callable[[Markov], None]:
    return _markov


@without_autocast
def _attend(scale: float, tensors: Attention) -> None:
    dtype = tensors.q.dtype
    exact = wide(dtype)
    q, (keys, is_visible) = tensors.q.to(exact), _key_list(tensors)
    row_max = q.new_full((*q.shape[:3], 1), -math.inf)
    row_sum, acc = torch.zeros_like(row_max), torch.zeros_like(q)
    for start in range(0, keys.shape[1], GROUP):
        is_hidden = ~is_visible[:, start : start + GROUP]
        group = keys[:, start : start + GROUP].to(exact).masked_fill(is_hidden[..., None], 0)
        scores = (torch.einsum("bkhd,bnd->bkhn", q, group) * scale).masked_fill(is_hidden[:, None, None], -math.inf)
        previous, row_max = row_max, row_max.maximum(scores.amax(3, keepdim=True))
        shift = row_max.masked_fill(row_max.isneginf(), 0)
        weights, decay = (scores - shift).exp(), (previous - shift).exp()
        row_sum = row_sum * decay + weights.sum(3, keepdim=True)
        acc = acc * decay + torch.einsum("bkhn,bnd->bkhd", weights.to(dtype).to(exact), group)
    out = acc / (row_sum + (tensors.sinks[:, None] - row_max).exp())
    is_wrong = (tensors.slots < 0) | (tensors.slots >= len(tensors.ring)) | (tensors.last < -1)
    tensors.out.copy_(out.masked_fill(is_wrong[:, None, None, None], math.nan))


def _key_list(tensors: Attention) -> tuple[Tensor, Tensor]:
    """Each request's ring entries in use, then its block, then hidden padding; and which of them are visible."""
    _, ring, positions, slots, lo, last, block, *_ = tensors
    window, tokens = ring.shape[1], block.shape[1]
    slots, lo, last = slots.clamp(0, len(ring) - 1), lo[:, None], last[:, None]
    held = positions[slots]
    vectors = torch.cat([ring[slots], block], 1)
    is_visible = torch.cat([(held >= 0) & (lo <= held) & (held <= last), held.new_ones(block.shape[:2]).bool()], 1)

    places, used = torch.arange(window + tokens, device=ring.device), last.clamp(-1, window - 1) + 1
    sources = torch.where(places < used, places, places - used + window).clamp(max=window + tokens - 1)
    where = torch.arange(len(slots), device=ring.device)[:, None], sources
    return vectors[where], is_visible[where] & (places < used + tokens)


@without_autocast
def _markov(tensors: Markov) -> None:
    base, prev, embed, weight, out = tensors
    exact = wide(embed.dtype)
    is_wrong = (prev < 0) | (prev >= len(embed))
    rows = embed[prev.clamp(0, len(embed) - 1)].to(exact).masked_fill(is_wrong[:, None], math.nan)
    for start in range(0, len(weight), VOCABULARY_CHUNK):
        words = slice(start, start + VOCABULARY_CHUNK)
        out[:, words] = rows @ weight[words].to(exact).T + base[:, words]
