"""`attn_implementation="tileway"` for Hugging Face transformers: `decode_attention` for each step of one token."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

import tileway
from tileway.integrations import transformers_masks as masks
from tileway.ops import validate
from tileway.ops.operands import wide
from tileway.routing import hosts

NAME = "tileway"
# With these, a model leaves part of its attention to one particular kernel. Ignoring them would change the result.
_FOREIGN = ("indices", "block_indices", "sinks")
_has_fast_route = hosts.fast_route_predicate(
    "decode_attention", lambda empty, dim, width: (empty(1, 1, 1, dim), empty(1, 1, 1, dim), empty(1, 1, 1, width))
)


def register() -> None:
    """Adds `attn_implementation="tileway"` to transformers, for every model of this process."""
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError(
            f'attn_implementation="{NAME}" needs transformers 5 or later: pip install "transformers>=5" ({error})'
        ) from error
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, masks.create)  # Without it, models would attend to padding.


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """From `[batch, heads, seq, dim]` tensors, a `[batch, seq, heads, dim]` result, and its weights or None."""
    for name in _FOREIGN:
        if options.get(name) is not None:
            raise ValueError(
                f'{type(module).__name__} passes `{name}`, which attn_implementation="{NAME}" does not support: '
                'load this model with attn_implementation="eager"'
            )
    sinks, softcap, wants_weights = options.get("s_aux"), options.get("softcap"), options.get("output_attentions")
    if query.shape[2] == 1 and not dropout and not wants_weights and options.get("position_bias") is None:
        out = _decode(module, query, key, value, attention_mask, sinks, softcap, scaling)
        if out is not None:
            return out, None
    if sinks is not None or softcap is not None or wants_weights:
        return _eager(module, query, key, value, attention_mask, dropout, scaling, options)

    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    result: tuple[Tensor, None] = sdpa_attention_forward(
        module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **options
    )
    return result


def _decode(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    softcap: float | None,
    scale: float | None,
) -> Tensor | None:
    """One token's attention with the cache in place, or None if `decode_attention` is not the way to it."""
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, sinks)):
        return None
    q, k, v = (validate.autocast(x).transpose(1, 2) for x in (q, k, v))
    (batch, _, _, dim), (cached, keys, _, width) = q.shape, v.shape
    if batch != cached or not k.numel():
        return None
    # On a GPU, a call that no fast route takes is better left to SDPA than to the `reference` route.
    if not (q.is_cpu or (q.is_cuda and _has_fast_route(q.dtype, dim, width))):
        return None
    if mask is None:
        return tileway.decode_attention(q, k, v, sinks=sinks, softcap=softcap, scale=scale)
    spacing = _spacing(k)
    if spacing is None or spacing != _spacing(v) or not masks.selects_keys(mask, batch, keys):
        return None
    starts, lengths, table = masks.visible_keys(mask, batch, spacing, getattr(module, "layer_idx", None))
    k, v = _as_pages(k, spacing), _as_pages(v, spacing)
    return tileway.decode_attention(
        q, k, v, starts=starts, lengths=lengths, page_table=table, sinks=sinks, softcap=softcap, scale=scale
    )


def _spacing(cache: Tensor) -> int | None:
    """The step from one sequence to the next, counted in steps from one key to the next, if that is a whole number."""
    sequence, key = cache.stride(0) if len(cache) > 1 else 0, cache.stride(1)
    return sequence // key if key and sequence % key == 0 else None


def _as_pages(cache: Tensor, spacing: int) -> Tensor:
    """A view in which key j of sequence b is page `b * spacing + j`. No table names the pages in between."""
    (batch, keys, heads, dim), (_, key, head, channel) = cache.shape, cache.stride()
    return cache.as_strided(((batch - 1) * spacing + keys, 1, heads, dim), (key, key, head, channel))


def _eager(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    scale: float | None,
    options: dict[str, Any],
) -> tuple[Tensor, Tensor]:
    """Attention with every score in memory, since SDPA takes neither sinks nor a softcap."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], dim=1) for x in (k, v))
    scores = q @ k.mT * validate.scale(scale, q)
    if (softcap := options.get("softcap")) is not None:
        scores = (scores / softcap).tanh() * softcap
    if (bias := options.get("position_bias")) is not None:
        scores = scores + bias
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    if mask is None and is_causal and q.shape[2] > 1:
        mask = q.new_ones(scores.shape[2:], dtype=torch.bool).tril()
    if mask is not None:  # The fill is not -inf, since a query that is padding sees no key.
        scores = scores.where(mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
    if (sinks := options.get("s_aux")) is not None:
        scores = torch.cat([scores, sinks.reshape(-1, 1, 1).expand(*scores.shape[:3], 1)], dim=3)
    weights = scores.softmax(3, dtype=wide(scores.dtype))[..., : k.shape[2]]
    weights = nn.functional.dropout(weights.to(v.dtype), dropout)
    return (weights @ v).transpose(1, 2).contiguous(), weights
