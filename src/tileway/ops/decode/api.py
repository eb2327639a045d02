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
    lengths: Tensor | None = ...,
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
    lengths: Tensor | None = ...,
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
    lengths: Tensor | None = None,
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
        lengths: `[batch]`, the T new tokens included; the whole cache by default. 0 marks a padding row.
        starts: `[batch]`: earlier keys are hidden.
        page_table: `[batch, max pages]`. With it, k and v are `[pages, page size, KV heads, dim]`.
        window: A query sees only so many keys, up to and including its own.
        sinks: `[heads]` logits that join the softmax denominator alone.
        softcap: Scaled scores become `softcap * tanh(score / softcap)`.
        scale: The factor on the scores; `dim ** -0.5` by default.
        k_scale: A number or a one-element tensor that multiplies the keys.
        v_scale: The same for the values.
        out: Written and returned.
        return_lse: Also return the natural log of the denominator without sinks, fp32 `[batch, T, heads]`.
    """
    q, k, v = validate.under_autocast(q, k, v)
    result: Tensor | tuple[Tensor, Tensor] = ops.call_decode(
        q, k, v, out, lengths, starts, page_table, sinks, k_scale, v_scale, window, softcap, scale, return_lse
    )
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
