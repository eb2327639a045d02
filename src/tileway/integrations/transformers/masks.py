"""Makes a transformers model's masks, and notes on each what is known of it without reading its values.

A note is an attribute of the tensor, with the tensor's version. So a mask that a model slices, copies or rewrites has
none, and is taken for what it holds.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from tileway.integrations.transformers import models, repeats
from tileway.runtime import torch_compat

_NO_SKIP = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
_VERSION, _CAUSAL, _IS_PROMPT = "_tileway_version", "_tileway_causal", "_tileway_is_prompt"


class Causal(NamedTuple):
    """A causal mask with no padding, in the terms of `decode_attention`."""

    window: int | None = None
    lengths: Tensor | None = None
    is_top_left: bool = False  # It is SDPA's `is_causal`, with the first query at the first key. Nothing else is set.


def create(*, config: Any = None, **arguments: Any) -> Tensor | None:
    """The mask that SDPA would get. A model that lacks SDPA gets eager attention's, since it may add it to scores."""
    kind = models.SKIPPABLE if config is None else models.masks_needed(type(config))
    if is_compiling():
        return _mask(kind, arguments | {"config": config}, None)[0]
    repeats.begin_step()
    causal = _pattern(**arguments)
    is_step = arguments.get("q_length") == 1 and arguments.get("allow_is_causal_skip", True)
    if is_step and kind != models.ADDITIVE and causal and causal.window is None and causal.lengths is None:
        return None  # The token sees the whole cache, even if SDPA would get a mask for a full window.
    is_inference_step = arguments.get("q_length") == 1 and torch.is_inference_mode_enabled()
    with torch.inference_mode(False):  # An inference tensor has no version.
        mask, causal = _mask(kind, arguments | {"config": config}, causal)
        if mask is not None and is_inference_step:
            mask = mask.contiguous()  # Otherwise `generate` would do that, and get an inference tensor.
    if mask is not None and not mask.is_inference():
        setattr(mask, _VERSION, torch_compat.version(mask))
        setattr(mask, _CAUSAL, causal)
        setattr(mask, _IS_PROMPT, isinstance(offset := arguments.get("q_offset"), int) and offset == 0)
    return mask


def causal_note(mask: Tensor) -> Causal | None:
    """What a mask amounts to, if it is known to be causal and to have no padding."""
    if is_compiling():
        return None
    causal: Causal | None = getattr(mask, _CAUSAL, None)
    return causal if causal is not None and _is_as_made(mask) else None


def is_for_prompt(mask: Tensor) -> bool:
    """Whether a mask is known to be for an empty cache. Its shape does not show that if the cache is static."""
    return getattr(mask, _IS_PROMPT, False)


def only_hides(mask: Tensor) -> bool:
    """Whether a mask is known to add no bias to the keys that it leaves."""
    return mask.dtype == torch.bool or _is_as_made(mask)


def _is_as_made(mask: Tensor) -> bool:
    version = getattr(mask, _VERSION, None)
    return version is not None and (is_compiling() or version == torch_compat.version(mask))


def _mask(kind: int, arguments: dict[str, Any], causal: Causal | None) -> tuple[Tensor | None, Causal | None]:
    from transformers.masking_utils import sdpa_mask

    is_step = arguments.get("q_length") == 1
    if is_step and arguments.get("attention_mask") is not None:
        # To learn whether the mask can be left out, transformers would wait for the padding's values.
        arguments |= _NO_SKIP
    if kind == models.ADDITIVE:
        arguments |= {"allow_is_causal_skip": False}
    mask: Tensor | None = _padding_alone(**arguments) if is_step else None
    if mask is None:
        mask = sdpa_mask(**arguments)
    if mask is None and kind == models.BOOLEAN and not is_step and arguments.get("allow_is_causal_skip", True):
        # The model may drop the first queries, after which `is_causal` would align the others with the wrong keys.
        return sdpa_mask(**arguments | _NO_SKIP), Causal(is_top_left=True)
    if mask is None or kind != models.ADDITIVE:
        return mask, causal
    dtype = arguments.get("dtype", torch.float32)
    # In transformers 5.17, `eager_mask` copies a zero from the host, which waits for the GPU.
    return torch.full_like(mask, torch.finfo(dtype).min, dtype=dtype).masked_fill_(mask, 0), causal


def _padding_alone(*, attention_mask: Tensor | None = None, **arguments: Any) -> Tensor | None:
    """A step's mask, if only padding hides any key. That takes one launch, where transformers makes about ten."""
    if attention_mask is None or is_compiling() or not isinstance(arguments.get("q_offset"), int):
        return None
    if arguments.get("kv_offset") or attention_mask.shape != (arguments["batch_size"], arguments["kv_length"]):
        return None
    return attention_mask[:, None, None].to(torch.bool, copy=True) if _pattern(**arguments) == Causal() else None


def _pattern(
    *,
    batch_size: int,
    q_length: int = 0,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Any = None,
    attention_mask: Tensor | None = None,
    device: torch.device | str = "cpu",
    **others: Any,
) -> Causal | None:
    """Reads the arguments of transformers' mask functions. A static cache keeps `q_offset` on the device."""
    from transformers.masking_utils import causal_mask_function

    if attention_mask is not None or "cache_position" in others:  # Early releases give that in place of an offset.
        return None
    window = None
    if mask_function is not causal_mask_function and (window := _window(mask_function)) is None:
        return None
    if window is not None and window >= kv_length:
        window = None
    end = q_offset + (q_length - kv_offset)
    if isinstance(end, Tensor):
        return Causal(window, end.reshape(1).repeat(batch_size))
    if not q_length <= end <= kv_length:
        return None
    if end == q_length > 1 and window is None:
        return Causal(is_top_left=True)
    return Causal(window, None if end == kv_length else torch.full((batch_size,), end, device=device))


def _window(function: Any) -> int | None:
    """The size that `sliding_window_causal_mask_function` made this function from, or None for any other function."""
    from transformers import masking_utils

    match _enclosed(function, masking_utils.and_masks()):
        case [(overlay, masking_utils.causal_mask_function)]:
            match _enclosed(overlay, masking_utils.sliding_window_overlay(1)):
                case [int(window)] if window > 0:
                    return window
    return None


def _enclosed(function: Any, sibling: Any) -> list[Any]:
    """The values in a function's closure, if it has the same code as `sibling`."""
    is_alike = getattr(function, "__code__", None) is sibling.__code__
    return [cell.cell_contents for cell in function.__closure__] if is_alike else []
