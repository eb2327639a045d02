"""The function that transformers calls in each layer. It chooses among `decode_attention`, SDPA and eager attention."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tileway.integrations.transformers import decode, eager, masks
from tileway.integrations.transformers.models import NAME

# With these, a model leaves part of its attention to one particular kernel. Ignoring them would change the result.
_FOREIGN = ("indices", "block_indices", "sinks")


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
    get = options.get
    for name in _FOREIGN:
        if get(name) is not None:
            raise ValueError(
                f'{type(module).__name__} passes `{name}`, which attn_implementation="{NAME}" does not support: '
                'load this model with attn_implementation="eager"'
            )
    sinks, softcap, wants_weights, tokens = get("s_aux"), get("softcap"), get("output_attentions"), query.shape[2]
    is_short = tokens == 1
    if attention_mask is not None and not is_short:
        causal = masks.causal_note(attention_mask)
        if causal and causal.is_top_left and attention_mask.shape[2:] == (tokens, key.shape[2]):
            attention_mask, options["is_causal"] = None, True  # SDPA's fastest kernels take no mask.
        else:
            is_short = _is_draft(attention_mask, tokens, key.shape[2]) and _is_causal(module, options)

    if is_short and not dropout and not wants_weights and get("position_bias") is None:
        out = decode.attend(module, query, key, value, attention_mask, sinks, softcap, scaling)
        if out is not None:
            return out, None
    if sinks is not None or softcap is not None or wants_weights:
        return eager.attend(query, key, value, attention_mask, _is_causal(module, options), dropout, scaling, options)

    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    result: tuple[Tensor, None] = sdpa_attention_forward(
        module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **options
    )
    return result


def _is_draft(mask: Tensor, tokens: int, keys: int) -> bool:
    # A traced length that may vary counts as long: comparing it would narrow the lengths that the graph takes.
    return statically_known_true(tokens <= decode.MOST_TOKENS) and 1 < tokens < keys and not masks.is_for_prompt(mask)


def _is_causal(module: nn.Module, options: dict[str, Any]) -> bool:
    given = options.get("is_causal")
    return bool(getattr(module, "is_causal", True) if given is None else given)
