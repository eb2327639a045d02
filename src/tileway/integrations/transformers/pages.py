"""Turns any mask that only hides keys into `decode_attention`'s indices, with each query as a sequence of its own.

Only a sync could tell left padding from a mask with holes. So the indices are those that serve both: `lengths`
over a table of one-key pages, in which the visible keys close ranks.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tileway.runtime import streams, torch_compat

_MEMO = "_tileway_memo"


class Keys(NamedTuple):
    """What each query sees, with the queries of a sequence next to each other."""

    lengths: Tensor
    page_table: Tensor


def view(cache: Tensor) -> tuple[Tensor, int] | tuple[None, None]:
    """A `[batch, heads, keys, dim]` cache as pages, where key j of sequence b is page `b * spacing + j`, and `spacing`.

    No table names the pages in between. There is no such view unless sequences are a whole number of keys apart.
    """
    (batch, heads, keys, dim), (sequence, head, key, channel) = cache.shape, cache.stride()
    if not key or (batch > 1 and sequence % key):
        return None, None
    spacing = sequence // key if batch > 1 else 0
    return cache.as_strided(((batch - 1) * spacing + keys, 1, heads, dim), (key, key, head, channel)), spacing


def visible_keys(mask: Tensor, batch: int, spacing: int, layer: int | None) -> Keys:
    """The indices into such a view. A step's layers share them, if the mask has a `state`."""
    if not isinstance(layer, int) or torch.compiler.is_compiling() or mask.is_inference():
        return _derive(mask, batch, spacing)
    facts = batch, spacing, state(mask)
    known, first_layer, keys = getattr(mask, _MEMO, (None, 0, None))
    # Coming back to a layer is a new step, and nothing else shows that a graph's replay has rewritten the mask.
    if keys is None or known != facts or layer <= first_layer:
        keys = _derive(mask, batch, spacing)
        setattr(mask, _MEMO, (facts, layer, keys))
    return keys


def state(mask: Tensor) -> object:
    """While this stays the same, so do a mask's indices. An inference tensor has none, since no write to it shows.

    Another stream might read the indices before they are written, and another graph would not derive them anew.
    """
    return torch_compat.version(mask), mask.is_cuda and streams.queue(mask.get_device())


def _derive(mask: Tensor, batch: int, spacing: int) -> Keys:
    _, _, tokens, keys = mask.shape
    is_visible = (mask if mask.dtype == torch.bool else mask == 0).expand(batch, 1, tokens, keys)
    ranks = is_visible.reshape(batch * tokens, keys).cumsum(1)
    table = torch.searchsorted(ranks, torch.arange(1, keys + 1, device=mask.device).expand_as(ranks).contiguous())
    if batch > 1:
        firsts = torch.arange(batch, device=mask.device)[:, None, None] * spacing
        table = (table.view(batch, tokens, keys) + firsts).view(batch * tokens, keys)
    return Keys(is_visible.sum(3).flatten(), table)
