"""Checks each public function's arguments, and returns them as its routes take them."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tileway.ops import validate
from tileway.ops.decode import reference
from tileway.ops.decode.interface import Parts, Settings, Tensors
from tileway.ops.operands import bounded

FP8 = torch.float8_e4m3fn
_WIDEST_WINDOW = 1 << 62  # any wider one hides no more, and does not fit an operator's integer
_EXTREME_CAP = 2.0**64  # a larger one caps nothing, one below its inverse leaves nothing, and fp32 can divide by both


def decode_attention(
    q: Any,
    k: Any,
    v: Any,
    out: Any = None,
    lengths: Any = None,
    starts: Any = None,
    page_table: Any = None,
    sinks: Any = None,
    k_scale: Any = 1.0,
    v_scale: Any = 1.0,
    q_lengths: Any = None,
    k_new: Any = None,
    v_new: Any = None,
    window: Any = None,
    softcap: Any = None,
    scale: Any = None,
    return_lse: Any = False,
) -> tuple[Tensors, Settings]:
    """The arguments come after autocast. `out` is None unless it was given, and `lse` is None."""
    q = validate.activation("q", q)
    batch, tokens, heads, _ = q.shape
    if page_table is not None:
        page_table = validate.tensor("page_table", page_table, validate.INDICES, q.device)
        validate.with_axes("page_table", page_table, "batch", "max pages")
        validate.shape("page_table", page_table, (batch, page_table.shape[1]), "q's batch")
    _cache(q, k, v, is_paged=page_table is not None)
    if k_new is not None or v_new is not None:
        _new_tokens("k", k_new, k, q)
        _new_tokens("v", v_new, v, q)
    for name, x in (("lengths", lengths), ("starts", starts), ("q_lengths", q_lengths)):
        if x is not None:
            validate.shaped(name, x, validate.INDICES, q, (batch,), "q's batch")
    out, sinks = validate.out(out, q, (batch, tokens, heads, v.shape[3])), _sinks(sinks, q)
    (k_scales, k_scale), (v_scales, v_scale) = _factor("k_scale", k_scale, k), _factor("v_scale", v_scale, v)
    if window is not None:
        window = min(validate.integer("window", window, least=1), _WIDEST_WINDOW)
    validate.flag("return_lse", return_lse)
    validate.no_gradients("decode_attention", q=q, k=k, v=v, k_new=k_new, v_new=v_new, out=out)
    validate.no_gradients("decode_attention", sinks=sinks, k_scale=k_scales, v_scale=v_scales)
    indices = lengths, starts, page_table
    tensors = Tensors(q, k, v, out, None, *indices, sinks, k_scales, v_scales, q_lengths, k_new, v_new)
    return tensors, Settings(window, _softcap(softcap), validate.scale(scale, q), k_scale, v_scale, False)


def operator(tensors: Tensors) -> None:
    """An exported or traced graph calls the operator with whatever it is given, and a kernel trusts the shapes."""
    q, k, v, out, lse, lengths, starts, page_table, sinks, k_scale, v_scale, *others = tensors
    scales = (1.0 if x is None else x for x in (k_scale, v_scale))
    with torch.no_grad():
        decode_attention(q, k, v, out, lengths, starts, page_table, sinks, *scales, *others)
    if lse is not None:
        validate.shaped("lse", lse, (torch.float32,), q, q.shape[:3], "q's without dim")
        if not lse.is_contiguous():
            raise ValueError(f"lse must be contiguous, got strides {lse.stride()}")


def merge_attention(outs: Any, lses: Any, sinks: Any = None) -> Parts:
    validate.with_axes("outs", validate.tensor("outs", outs, validate.FLOATS), "parts", "batch", "seq", "heads", "dim")
    if outs.shape[4] == 0:
        raise ValueError(f"outs must have dim > 0, got shape {tuple(outs.shape)}")
    validate.shaped("lses", lses, validate.exact(outs.dtype), outs, outs.shape[:4], "that of outs without dim")
    validate.no_gradients("merge_attention", outs=outs, lses=lses, sinks=_sinks(sinks, outs))
    return Parts(outs, lses, sinks)


def indices(tensors: Tensors, settings: Settings) -> None:
    """Raises `ValueError` for an index out of range. This reads values, so on a GPU it syncs."""
    capacity, table = reference.capacity(tensors), tensors.page_table
    for name, x in (("lengths", tensors.lengths), ("starts", tensors.starts)):
        if x is not None:
            bounded(name, x, 0, capacity)
    if tensors.q_lengths is not None:
        bounded("q_lengths", tensors.q_lengths, 0, tensors.q.shape[1])
    if table is not None and tensors.q.shape[1]:
        first, end = reference.ranges(tensors, settings.window)
        if tensors.k_new is not None:  # A new key is written even if `starts` hides it.
            first = first.minimum((end - 1).clamp(min=0))
        first, end, (pages, page_size) = first[:, :1], end.amax(1, keepdim=True), tensors.k.shape[:2]
        page_starts = torch.arange(table.shape[1], device=table.device) * page_size
        is_used = (first < end) & (page_starts < end) & (page_starts + page_size > first)
        bounded("page_table", table[is_used], 0, pages - 1)


def _cache(q: Tensor, k: Any, v: Any, *, is_paged: bool) -> None:
    axes = ("pages", "page size") if is_paged else ("batch", "seq")
    validate.with_axes("k", validate.tensor("k", k, (q.dtype, FP8), q.device), *axes, "heads", "dim")
    validate.with_axes("v", validate.tensor("v", v, (k.dtype,), q.device), *axes, "heads", "dim")
    (batch, _, heads, dim), (pages, page_size, kv_heads, _) = q.shape, k.shape
    validate.shape(
        "k", k, (pages if is_paged else batch, page_size, kv_heads, dim), "q's dim" if is_paged else "q's batch and dim"
    )
    validate.shape("v", v, (pages, page_size, kv_heads, v.shape[3]), "k's but for dim")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(f"k must have a number of heads that divides q's {heads}, got {kv_heads}")
    if v.shape[3] == 0:
        raise ValueError(f"v must have dim > 0, got shape {tuple(v.shape)}")
    if is_paged and page_size == 0:
        raise ValueError(f"k must have a page size of at least 1, got shape {tuple(k.shape)}")


def _new_tokens(name: str, new: Any, cache: Tensor, q: Tensor) -> None:
    if new is None:
        raise ValueError(f"k_new and v_new must be given together, but {name}_new is None")
    meaning = f"q's batch and tokens, and {name}'s heads and dim"
    validate.shaped(f"{name}_new", new, (q.dtype,), q, (*q.shape[:2], *cache.shape[2:]), meaning)
    validate.writable(name, cache)


def _sinks(value: Any, like: Tensor) -> Tensor | None:
    if value is None:
        return None
    return validate.shaped("sinks", value, validate.FLOATS, like, (like.shape[-2],), "one for each query head")


def _softcap(value: Any) -> float | None:
    if value is None:
        return None
    if (cap := validate.number("softcap", value)) <= 0:
        raise ValueError(f"softcap must be positive or None, got {cap}")
    return min(max(cap, 1 / _EXTREME_CAP), _EXTREME_CAP)


def _factor(name: str, value: Any, cache: Tensor) -> tuple[Tensor | None, float]:
    if not isinstance(value, Tensor):
        return None, validate.number(name, value)
    shape, heads = tuple(validate.tensor(name, value, validate.FLOATS, cache.device).shape), cache.shape[2]
    if value.numel() != 1 and shape != (heads,):
        raise ValueError(
            f"{name} must be a number, or a tensor of one element or of {heads} KV heads, got shape {shape}"
        )
    return value, 1.0
