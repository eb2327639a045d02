"""A step or a draft on `decode_attention`, with the cache in place."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

import tileway
from tileway.integrations.transformers import masks, pages, repeats
from tileway.ops import validate
from tileway.routing import hosts

# These are not the kernels' limits. More new tokens are a prompt, which is SDPA's work.
MOST_TOKENS = 32
# Where each query is a sequence of its own, each reads the cache and has a row of the page table.
MOST_QUERIES = 256

has_fast_route = hosts.fast_route_predicate(
    "decode_attention",
    lambda empty, dim, width: (empty(1, 1, 1, dim), empty(1, 1, 1, dim), empty(1, 1, 1, width)),
)


def attend(
    module: nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    softcap: float | None,
    scale: float | None,
) -> Tensor | None:
    """The result, or None if `decode_attention` is not the way to it. Several tokens must come with a mask."""
    layer, operands = getattr(module, "layer_idx", None), (q, k, v)
    if sinks is None and (out := repeats.attend(layer, operands, mask, softcap, scale)) is not None:
        return out
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, sinks)):
        return None
    q, k, v = validate.under_autocast(q, k, v)
    (batch, heads, tokens, dim), (cached, _, _, width) = q.shape, v.shape
    if batch != cached or not k.numel():
        return None
    # On a GPU, a call that no fast route takes is better left to SDPA than to the `reference` route.
    if not (q.is_cpu or (q.is_cuda and has_fast_route(q.dtype, dim, width))):
        return None
    if (call := _call(q.transpose(1, 2), k, v, mask, layer)) is None:
        return None
    views, indices = call
    result: Tensor = tileway.decode_attention(*views, **indices, sinks=sinks, softcap=softcap, scale=scale)
    if tokens > 1:
        return result.view(batch, tokens, heads, width)
    if sinks is None:
        repeats.remember(layer, operands, mask, views, **indices, softcap=softcap, scale=scale)
    return result


def _call(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, layer: int | None
) -> tuple[repeats.Operands, dict[str, Any]] | None:
    """The operands and the keywords with which `decode_attention` sees what the mask shows, if there are any."""
    (batch, tokens, heads, dim), (_, _, keys, _) = q.shape, v.shape
    if mask is None:
        return (q, k.transpose(1, 2), v.transpose(1, 2)), {}
    if mask.shape not in ((batch, 1, tokens, keys), (1, 1, tokens, keys)):
        return None
    if (causal := masks.causal_note(mask)) and len(mask) == batch:
        return (q, k.transpose(1, 2), v.transpose(1, 2)), {"lengths": causal.lengths, "window": causal.window}

    if not masks.only_hides(mask) or (tokens > 1 and batch * tokens > MOST_QUERIES):
        return None
    (k_pages, spacing), (v_pages, v_spacing) = pages.view(k), pages.view(v)
    if k_pages is None or v_pages is None or spacing is None or spacing != v_spacing:
        return None
    lengths, table = pages.visible_keys(mask, batch, spacing, layer)
    queries = q.reshape(batch * tokens, 1, heads, dim) if tokens > 1 else q
    return (queries, k_pages, v_pages), {"lengths": lengths, "page_table": table}
