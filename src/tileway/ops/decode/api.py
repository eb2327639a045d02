"""The public functions of decode attention."""

from __future__ import annotations

from typing import Literal, overload

from torch import Tensor

from tileway.ops import validate
from tileway.ops.decode import ops


@overload
def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    k_new: Tensor | None = ...,
    v_new: Tensor | None = ...,
    lengths: Tensor | None = ...,
    q_lengths: Tensor | None = ...,
    starts: Tensor | None = ...,
    page_table: Tensor | None = ...,
    window: int | None = ...,
    sinks: Tensor | None = ...,
    softcap: float | None = ...,
    scale: float | None = ...,
    k_scale: float | Tensor = ...,
    v_scale: float | Tensor = ...,
    out: Tensor | None = ...,
    return_lse: Literal[False] = ...,
) -> Tensor: ...
@overload
def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    k_new: Tensor | None = ...,
    v_new: Tensor | None = ...,
    lengths: Tensor | None = ...,
    q_lengths: Tensor | None = ...,
    starts: Tensor | None = ...,
    page_table: Tensor | None = ...,
    window: int | None = ...,
    sinks: Tensor | None = ...,
    softcap: float | None = ...,
    scale: float | None = ...,
    k_scale: float | Tensor = ...,
    v_scale: float | Tensor = ...,
    out: Tensor | None = ...,
    return_lse: Literal[True],
) -> tuple[Tensor, Tensor]: ...
def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    lengths: Tensor | None = None,
    q_lengths: Tensor | None = None,
    starts: Tensor | None = None,
    page_table: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Causal attention of each sequence's last T tokens against its KV cache. Inference only.

    Args:
        q: Queries, `[batch, T, heads, dim]` with any strides.
        k: The cache's keys, `[batch, capacity, KV heads, dim]`, of q's dtype or `float8_e4m3fn`.
        v: Its values, likewise. Their width may differ, as in MLA.
        k_new: `[batch, T, KV heads, dim]` of q's dtype, written to the last T of `lengths` places in k and then
            attended to. An fp8 cache stores them divided by `k_scale`, saturating.
        v_new: The same for v. Give both or neither.
        lengths: `[batch]`, the T new tokens included; the whole cache by default. 0 marks a padding row.
        q_lengths: `[batch]`: a sequence has only its first so many tokens, in place of T. The other rows give zeros.
        starts: `[batch]`: earlier keys are hidden.
        page_table: `[batch, max pages]`. With it, k and v are `[pages, page size, KV heads, dim]`.
        window: A query sees only so many keys, up to and including its own.
        sinks: `[heads]` logits that join the softmax denominator alone.
        softcap: Scaled scores become `softcap * tanh(score / softcap)`.
        scale: The factor on the scores; `dim ** -0.5` by default.
        k_scale: What multiplies the cache's keys: a number, or a tensor of one element or `[KV heads]`.
        v_scale: The same for the values.
        out: Written and returned.
        return_lse: Also return the natural log of the denominator without sinks, fp32 `[batch, T, heads]`.
    """
    if k_new is None:
        q, k, v = validate.under_autocast(q, k, v)
    else:  # A cast cache would be a copy, and the write would be lost.
        q, k_new, v_new = validate.under_autocast(q, k_new, v_new)
    optional = out, lengths, starts, page_table, sinks, k_scale, v_scale, q_lengths, k_new, v_new
    result: Tensor | tuple[Tensor, Tensor] = ops.call_decode(q, k, v, *optional, window, softcap, scale, return_lse)
    return result


def merge_attention(outs: Tensor, lses: Tensor, *, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Joins attention over disjoint sets of keys into `(out, lse)` over all of them. Inference only.

    Args:
        outs: Each part's result, computed without sinks: `[parts, batch, T, heads, dim]`.
        lses: Each part's `lse`, fp32 `[parts, batch, T, heads]`. A part with `-inf` drops out.
        sinks: `[heads]` logits that join the denominator of `out`. `lse` leaves them out.
    """
    result: tuple[Tensor, Tensor] = ops.call_merge(outs, lses, sinks)
    return result
