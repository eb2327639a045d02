"""The public functions of speculative drafting."""

from __future__ import annotations

from torch import Tensor

from tileway.ops import validate
from tileway.ops.draft import ops


def draft_attention(
    q: Tensor,
    ring: Tensor,
    positions: Tensor,
    slots: Tensor,
    lo: Tensor,
    last: Tensor,
    block: Tensor,
    sinks: Tensor,
    *,
    scale: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Attention of K drafted tokens over a request's ring and over each other. Inference only.

    Each vector is both key and value, for all heads. The order of rounding is fixed: docs/draft.md gives it.

    Args:
        q: Queries, `[batch, K, heads, dim]` with any strides.
        ring: `[slots, window, dim]`. Position p lives at `p % window`.
        positions: `[slots, window]`: the position that each entry holds, or -1.
        slots: `[batch]`: each request's slot.
        lo: `[batch]`: its first visible position.
        last: `[batch]`: its last visible position, or -1 for an empty history.
        block: `[batch, K, dim]`: the drafted tokens' own vectors, all visible to each of them.
        sinks: `[heads]` fp32 logits that join the softmax denominator alone.
        scale: The factor on the scores; `dim ** -0.5` by default.
        out: Written and returned.
    """
    q, ring, block = validate.under_autocast(q, ring, block)
    result: Tensor = ops.call_attention(q, ring, positions, slots, lo, last, block, sinks, out, scale)
    return result


def markov_logits(base: Tensor, prev: Tensor, embed: Tensor, weight: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`base + embed[prev] @ weight.T`, summed in fp32, with `base` added last. Inference only.

    Args:
        base: fp32 logits, `[batch, vocabulary]`.
        prev: `[batch]`: each request's previous token.
        embed: `[tokens, rank]`.
        weight: `[vocabulary, rank]`, of embed's dtype.
        out: Written and returned. It may be `base`.
    """
    result: Tensor = ops.call_markov(base, prev, embed, weight, out)
    return result
