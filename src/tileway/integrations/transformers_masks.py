"""Makes a transformers model's masks, and turns that of a decode step into `decode_attention`'s indices.

Only a sync could tell left padding from a mask with holes. So the indices are those that serve both: `starts` and
`lengths` over a table of one-key pages, in which the visible keys close ranks.
"""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileway.runtime import torch_compat

_HAS_NO_BIAS = "_tileway_has_no_bias"
_MEMO = "_tileway_memo"


class Keys(NamedTuple):
    """What each sequence's new token sees."""

    starts: Tensor
    lengths: Tensor
    page_table: Tensor


def create(*, config: Any = None, **arguments: Any) -> Tensor | None:
    """The mask that SDPA would get. A model that lacks SDPA gets eager attention's, since it may add it to scores."""
    from transformers.masking_utils import sdpa_mask

    if arguments.get("q_length") == 1 and arguments.get("attention_mask") is not None:
        # To learn whether the mask can be left out, transformers would wait for the padding's values.
        arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    is_boolean = config is None or _supports_sdpa(type(config))
    mask: Tensor | None = sdpa_mask(
        config=config, **arguments | ({} if is_boolean else {"allow_is_causal_skip": False})
    )
    if mask is None or is_boolean:
        return mask
    dtype = arguments.get("dtype", torch.float32)
    # In transformers 5.17, `eager_mask` copies a zero from the host, which waits for the GPU.
    bias = torch.full_like(mask, torch.finfo(dtype).min, dtype=dtype).masked_fill_(mask, 0)
    if not torch.compiler.is_compiling():
        setattr(bias, _HAS_NO_BIAS, True)
    return bias


def selects_keys(mask: Tensor, batch: int, keys: int) -> bool:
    """Whether a mask does no more than hide keys from one query, the same from every head."""
    is_plain = mask.dtype == torch.bool or getattr(mask, _HAS_NO_BIAS, False)
    return is_plain and mask.shape[1:] == (1, 1, keys) and len(mask) in (1, batch)


def visible_keys(mask: Tensor, batch: int, spacing: int, layer: int | None) -> Keys:
    """The indices for a cache in which key j of sequence b is page `b * spacing + j`. A step's layers share them."""
    if not isinstance(layer, int) or torch.compiler.is_compiling():
        return _derive(mask, batch, spacing)
    facts = batch, spacing, None if mask.is_inference() else torch_compat.version(mask)
    known, first_layer, keys = getattr(mask, _MEMO, (None, 0, None))
    # Coming back to a layer is a new step, and in inference mode nothing else shows that the mask was rewritten.
    if keys is None or known != facts or layer <= first_layer:
        keys = _derive(mask, batch, spacing)
        setattr(mask, _MEMO, (facts, layer, keys))
    return keys


def _derive(mask: Tensor, batch: int, spacing: int) -> Keys:
    is_visible = (mask if mask.dtype == torch.bool else mask == 0)[:, 0, 0].expand(batch, -1)
    ranks = is_visible.cumsum(1)
    starts = (ranks == 0).sum(1)
    wanted = torch.arange(1, ranks.shape[1] + 1, device=mask.device) - starts[:, None]
    table = torch.searchsorted(ranks, wanted) + torch.arange(batch, device=mask.device)[:, None] * spacing
    return Keys(starts, starts + ranks[:, -1], table)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _supports_sdpa(config_class: type) -> bool:
    return _all_support_sdpa(config_class)


@cache
def _all_support_sdpa(config_class: type) -> bool:
    """A mask function is given no model, so this asks every model class that takes such a configuration."""
    from transformers import PreTrainedModel

    classes: list[Any] = [PreTrainedModel]
    for each in classes:
        classes.extend(each.__subclasses__())
    return {each._supports_sdpa for each in classes if each.config_class is config_class} == {True}
