"""A step or a draft on `decode_attention`, with the cache in place.

At a small batch the host's time decides how fast a model generates. This runs in every layer, so it makes few calls.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

import tileway
from tileway.integrations.transformers import masks, pages
from tileway.ops import validate
from tileway.routing import hosts

# These are not the kernels' limits. More new tokens are a prompt, which is SDPA's work.
MOST_TOKENS = 32
# Where each query is a sequence of its own, each reads the cache and has a row of the page table.
MOST_QUERIES = 256

has_fast_route = hosts.fast_route_predicate(
    "decode_attention",
    lambda empty, tokens, dim, width: (empty(1, tokens, 1, dim), empty(1, tokens, 1, dim), empty(1, tokens, 1, width)),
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
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, sinks)):
        return None
    q, k, v = validate.under_autocast(q, k, v)
    (batch, heads, tokens, dim), (cached, _, keys, width) = q.shape, v.shape
    if batch != cached or not k.numel():
        return None
    # On a GPU, a call that no fast route takes is better left to SDPA than to the `reference` route.
    is_cpu = q.is_cpu
    if not (is_cpu or (q.is_cuda and has_fast_route(q.dtype, 1, dim, width))):
        return None
    q = q.transpose(1, 2)
    if mask is None:
        return tileway.decode_attention(
            q, k.transpose(1, 2), v.transpose(1, 2), sinks=sinks, softcap=softcap, scale=scale
        )
    if mask.shape not in ((batch, 1, tokens, keys), (1, 1, tokens, keys)):
        return None

    causal = masks.causal_note(mask)
    if causal and len(mask) == batch and (tokens == 1 or is_cpu or has_fast_route(q.dtype, tokens, dim, width)):
        k, v, (window, lengths, _) = k.transpose(1, 2), v.transpose(1, 2), causal
        return tileway.decode_attention(
            q, k, v, lengths=lengths, window=window, sinks=sinks, softcap=softcap, scale=scale
        )

    if not masks.only_hides(mask) or (tokens > 1 and batch * tokens > MOST_QUERIES):
        return None
    (k_pages, spacing), (v_pages, v_spacing) = pages.view(k), pages.view(v)
    if k_pages is None or v_pages is None or spacing is None or spacing != v_spacing:
        return None
    lengths, table = pages.visible_keys(mask, batch, spacing, getattr(module, "layer_idx", None))
    if tokens > 1:
        q = q.reshape(batch * tokens, 1, heads, dim)
    out = tileway.decode_attention(
        q, k_pages, v_pages, lengths=lengths, page_table=table, sinks=sinks, softcap=softcap, scale=scale
    )
    return out.view(batch, tokens, heads, width) if tokens > 1 else out
