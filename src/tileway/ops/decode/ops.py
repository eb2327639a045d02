"""The family's torch operators, and the plans that both they and eager calls run."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version

from tileway.ops import library, shortcut
from tileway.ops.decode import arguments, reference, routes
from tileway.ops.decode.interface import Run, Settings, Tensors, backend
from tileway.routing import forced, select


def _prepare(tensors: Tensors, settings: Settings, overrides: str) -> Run:
    q, k = tensors.q, tensors.k
    route = select(routes.DECODE_ATTENTION, routes.facts(tensors), q.device, overrides).route
    steps = backend(route if q.numel() and k.numel() and reference.capacity(tensors) else "reference")
    run = steps.prepare(tensors, settings._replace(is_deterministic=torch.are_deterministic_algorithms_enabled()))

    def checked(each: Tensors) -> None:
        arguments.indices(each, settings)
        run(each)

    return checked if shortcut.checks_values(q.device) else run


def _with_results(tensors: Tensors, *, return_lse: bool) -> Tensors:
    q, k, v, out, _, *others = tensors  # torch 2.8 cannot trace a slice of a named tuple
    result = q.new_empty((*q.shape[:3], v.shape[3])) if out is None else out
    lse = q.new_empty(q.shape[:3], dtype=torch.float32) if return_lse else None
    return Tensors(q, k, v, result, lse, *others)


def _plan_call(overrides: str, *values: Any) -> shortcut.Plan:
    tensors, settings = arguments.decode_attention(*values)
    tensors = _with_results(tensors, return_lse=values[-1])
    run, new_out = _prepare(tensors, settings, overrides), shortcut.allocator(tensors.out)
    new_lse = None if tensors.lse is None else shortcut.allocator(tensors.lse)
    has_k_scale, has_v_scale = tensors.k_scale is not None, tensors.v_scale is not None

    def call(each: tuple[Any, ...]) -> Any:
        q, k, v, out, lengths, starts, page_table, sinks, k_scale, v_scale, _, _, _, _ = each
        if out is None:
            out = new_out()
        else:
            _increment_version((out,))
        lse = None if new_lse is None else new_lse()
        k_scale, v_scale = k_scale if has_k_scale else None, v_scale if has_v_scale else None
        run(tuple.__new__(Tensors, (q, k, v, out, lse, lengths, starts, page_table, sinks, k_scale, v_scale)))
        return out if lse is None else (out, lse)

    return call


def _plan_operator(overrides: str, *values: Any) -> shortcut.Plan:
    count = len(Tensors._fields)
    tensors = Tensors(*values[:count])
    arguments.operator(tensors)
    run = _prepare(tensors, Settings._make((*values[count:], False)), overrides)

    def call(each: tuple[Any, ...]) -> None:
        _increment_version((each[3],))
        run(Tensors(*each[:count]))

    return call


def _dispatch(*values: Any) -> Tensor | tuple[Tensor, Tensor]:
    tensors, settings = arguments.decode_attention(*values)
    tensors = _with_results(tensors, return_lse=values[-1])
    decode_attention(*tensors, *tuple(settings)[:-1], forced())
    return tensors.out if tensors.lse is None else (tensors.out, tensors.lse)


decode_attention = library.define(
    "decode_attention(Tensor q, Tensor k, Tensor v, Tensor(a!) out, Tensor(b!)? lse, Tensor? lengths, Tensor? starts, "
    "Tensor? page_table, Tensor? sinks, Tensor? k_scales, Tensor? v_scales, SymInt? window, float? softcap, "
    "float scale, float k_scale, float v_scale, str forced) -> ()",
    shortcut.operator(_plan_operator),
    lambda *_: None,
)
decode = shortcut.eager(_plan_call, _dispatch)


def _plan_merge(overrides: str, outs: Tensor, lses: Tensor, sinks: Tensor | None) -> shortcut.Plan:
    arguments.merge_attention(outs, lses, sinks)
    route = select(routes.MERGE_ATTENTION, routes.merge_facts(outs), outs.device, overrides).route
    run = backend(route if outs.numel() else "reference").merge
    return lambda each: run(*each)


def _merge_shapes(outs: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:]), outs.new_empty(outs.shape[1:4], dtype=torch.float32)


def _dispatch_merge(outs: Any, lses: Any, sinks: Any) -> Any:
    arguments.merge_attention(outs, lses, sinks)
    return merge_attention(outs, lses, sinks, forced())


merge_attention = library.define(
    "merge_attention(Tensor outs, Tensor lses, Tensor? sinks, str forced) -> (Tensor, Tensor)",
    shortcut.operator(_plan_merge),
    _merge_shapes,
)
merge = shortcut.eager(_plan_merge, _dispatch_merge)
