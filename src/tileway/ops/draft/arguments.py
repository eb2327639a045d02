"""Checks each public function's arguments, and returns them as its routes take them."""

from __future__ import annotations

from typing import Any

from tileway.ops import validate
from tileway.ops.draft.interface import Attention, Markov
from tileway.ops.operands import bounded


def draft_attention(
    q: Any,
    ring: Any,
    positions: Any,
    slots: Any,
    lo: Any,
    last: Any,
    block: Any,
    sinks: Any,
    out: Any = None,
    scale: Any = None,
) -> tuple[Attention, float]:
    """q, ring and block come after autocast. `out` is None unless it was given."""
    batch, tokens, heads, dim = validate.activation("q", q).shape
    validate.with_axes("ring", validate.tensor("ring", ring, (q.dtype,), q.device), "slots", "window", "dim")
    validate.shape("ring", ring, (*ring.shape[:2], dim), "q's dim")
    if batch > 0 and ring.numel() == 0:
        raise ValueError(f"ring must have at least one slot and one entry, got shape {tuple(ring.shape)}")
    validate.shaped("positions", positions, validate.INDICES, q, ring.shape[:2], "ring's slots and window")
    for name, x in (("slots", slots), ("lo", lo), ("last", last)):
        validate.shaped(name, x, validate.INDICES, q, (batch,), "q's batch")
    validate.shaped("block", block, (q.dtype,), q, (batch, tokens, dim), "q's batch, tokens and dim")
    validate.shaped("sinks", sinks, validate.exact(q.dtype), q, (heads,), "one for each head")
    out = validate.out(out, q, q.shape)
    validate.no_gradients("draft_attention", q=q, ring=ring, block=block, sinks=sinks, out=out)
    return Attention(q, ring, positions, slots, lo, last, block, sinks, out), validate.scale(scale, q)


def markov_logits(base: Any, prev: Any, embed: Any, weight: Any, out: Any = None) -> Markov:
    """`out` is None unless it was given."""
    validate.with_axes("embed", validate.tensor("embed", embed, validate.FLOATS), "tokens", "rank")
    validate.with_axes(
        "base", validate.tensor("base", base, validate.exact(embed.dtype), embed.device), "batch", "vocabulary"
    )
    (batch, vocabulary), rank = base.shape, embed.shape[1]
    if batch > 0 and embed.numel() == 0:
        raise ValueError(f"embed must have at least one row and one column, got shape {tuple(embed.shape)}")
    validate.shaped("prev", prev, validate.INDICES, base, (batch,), "base's batch")
    validate.shaped("weight", weight, (embed.dtype,), base, (vocabulary, rank), "base's vocabulary and embed's rank")
    out = validate.out(out, base, base.shape)
    validate.no_gradients("markov_logits", base=base, embed=embed, weight=weight, out=out)
    return Markov(base, prev, embed, weight, out)


def attention_indices(tensors: Attention) -> None:
    """Raises `ValueError` for an index out of range, as the next does. They read values, so on a GPU they sync."""
    bounded("slots", tensors.slots, 0, len(tensors.ring) - 1)
    if (tensors.last < -1).any():
        raise ValueError(f"last must be at least -1, got {tensors.last.min().item()}")


def markov_indices(tensors: Markov) -> None:
    bounded("prev", tensors.prev, 0, len(tensors.embed) - 1)
