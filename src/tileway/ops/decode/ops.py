"""The family's torch operators, and the plans that both they and eager calls run."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from tileway.ops import library, plans, writers
from tileway.ops.decode import arguments, reference, routes
from tileway.ops.decode.interface import MAX_KEYS, Parts, Run, Settings, Steps, Tensors
from tileway.ops.operands import Output
from tileway.routing import forced, select_steps
from tileway.runtime import tracing
from tileway.runtime.torch_compat import increment_version


def _growth(table_place: int) -> plans.Growth:
    """The keys, the pool of pages and the page table may grow under one plan. k and v follow the first argument."""

    def facts(each: plans.Arguments) -> Hashable:
        k, v, table = each[1], each[2], each[table_place]
        (k_count, keys, _, _), (v_count, values, _, _) = k.shape, v.shape
        if table is None:
            sizes: Hashable = k_count, v_count, keys - values, min(keys, 2), keys > MAX_KEYS
        else:
            batch, pages = table.shape
            of_table = batch, min(pages, 2), keys * pages > MAX_KEYS, table.stride(1)
            sizes = min(k_count, 2), k_count - v_count, keys, values, of_table

        # Whether a kernel can read a tensor in place follows from the kinds of its strides.
        strides = k_batch, k_key, k_head, k_channel, v_batch, v_key, v_head, v_channel = k.stride() + v.stride()
        outer = k_batch | k_key | k_head | v_batch | v_key | v_head
        if k_channel == v_channel == 1 and not outer % 16 and 0 not in strides:
            return sizes
        return sizes, tuple((min(stride, 2), stride % 16) for stride in strides)

    return plans.Growth((1, 2, table_place), facts)


def _prepare(tensors: Tensors, settings: Settings, forced: str) -> Run:
    q, k = tensors.q, tensors.k
    steps: Steps = select_steps(routes.DECODE_ATTENTION, routes.facts(tensors), q.device, forced)
    prepare = steps.prepare if q.numel() and k.numel() and reference.capacity(tensors) else reference.prepare
    run = prepare(tensors, settings._replace(is_deterministic=torch.are_deterministic_algorithms_enabled()))

    def checked(each: Tensors) -> None:
        arguments.indices(each, settings)
        run(each)

    return checked if plans.checks_values(q.device) else run


def _with_results(*values: Any) -> tuple[Tensors, Settings]:
    """Checks the public function's arguments, which end in `return_lse`, and makes room for its results."""
    tensors, settings = arguments.decode_attention(*values)
    q, k, v, out, _, *others = tensors  # Torch 2.8 cannot trace a slice of a named tuple.
    result = q.new_empty((*q.shape[:3], v.shape[3])) if out is None else out
    lse = q.new_empty(q.shape[:3], dtype=torch.float32) if values[-1] else None
    return Tensors(q, k, v, result, lse, *others), settings


def _plan_call(*values: Any) -> plans.Plan:
    tensors, settings = _with_results(*values[:-1])
    run, new_out = _prepare(tensors, settings, values[-1]), Output(tensors.out, tensors.out.shape).new
    new_lse = None if tensors.lse is None else Output(tensors.lse, tensors.lse.shape).new
    has_k_scale, has_v_scale = tensors.k_scale is not None, tensors.v_scale is not None

    def call(each: plans.Arguments) -> Any:
        q, k, v, out, lengths, starts, table, sinks, k_scale, v_scale, q_lengths, k_new, v_new, _, _, _, _, _ = each
        if k_new is not None:
            increment_version((k, v))
        if out is None:
            out = new_out()
        else:
            increment_version((out,))
        lse = None if new_lse is None else new_lse()
        k_scale, v_scale = k_scale if has_k_scale else None, v_scale if has_v_scale else None
        fields = q, k, v, out, lse, lengths, starts, table, sinks, k_scale, v_scale, q_lengths, k_new, v_new
        run(tuple.__new__(Tensors, fields))
        return out if lse is None else (out, lse)

    return call


def _plan_operator(*values: Any) -> plans.Plan:
    count = len(Tensors._fields)
    tensors = Tensors(*values[:count])
    arguments.operator(tensors)
    run = _prepare(tensors, Settings._make((*values[count:-1], False)), values[-1])
    written = plans.picker((3,) if tensors.k_new is None else (1, 2, 3))

    def call(each: plans.Arguments) -> None:
        increment_version(written(each))
        run(Tensors(*each[:count]))

    return call


def _dispatch(*values: Any) -> Tensor | tuple[Tensor, Tensor]:
    tensors, settings = _with_results(*values[:-1])
    *first, q_lengths, k_new, _ = tensors
    numbers = tuple(settings)[:-1]
    tracing.guard_offsets(tensors.out)
    if k_new is None:
        decode_attention(*first, *numbers, values[-1], q_lengths)
    else:
        tracing.guard_offsets(tensors.k, tensors.v)
        decode_attention_append(*tensors, *numbers, values[-1])
    return tensors.out if tensors.lse is None else (tensors.out, tensors.lse)


def _read_only(*values: Any) -> None:
    """Saved programs call this operator, so `q_lengths` comes last. The dispatcher leaves it out if it is None."""
    tensors, numbers, q_lengths = values[:11], values[11:17], values[17:] or (None,)
    _run_operator(*tensors, *q_lengths, None, None, *numbers)


def _append_in_steps(*values: Any) -> bool:
    """Traces one write for each cache and then a read, if k and v are two inputs of the graph that share a storage.

    Inductor lets an operator write only one such input in place, and copies the other.
    """
    count = len(Tensors._fields)
    tensors, numbers = Tensors(*values[:count]), values[count:]
    k, v, (*_, k_scale, v_scale, forced) = tensors.k, tensors.v, numbers
    *first, k_scales, v_scales, q_lengths, k_new, v_new = values[:count]
    is_one_base = tracing.functional_base(k) is tracing.functional_base(v)
    if is_one_base or not tracing.share_functional_storage(k, v):
        return False
    indices = tensors.lengths, tensors.starts, tensors.page_table
    for cache, new, scales, scale in ((k, k_new, k_scales, k_scale), (v, v_new, v_scales, v_scale)):
        # The cache serves as both k and v of an attention over a window of one key, whose result is dropped.
        operands = new, cache, cache, new.new_empty(new.shape), None, *indices, None, scales, scales, q_lengths
        decode_attention_append(*operands, new, new, 1, None, 1.0, scale, scale, forced)
    decode_attention(*first, k_scales, v_scales, *numbers, q_lengths)
    return True


_TENSORS = (
    "Tensor(a!) out, Tensor(b!)? lse, Tensor? lengths, Tensor? starts, Tensor? page_table, Tensor? sinks, "
    "Tensor? k_scales, Tensor? v_scales"
)
_NUMBERS = "SymInt? window, float? softcap, float scale, float k_scale, float v_scale, str forced"
_run_operator = plans.Plans(_plan_operator, is_brief=True, growth=_growth(table_place=7)).run
decode_attention = writers.define(
    "decode_attention", f"Tensor q, Tensor k, Tensor v, {_TENSORS}, {_NUMBERS}, Tensor? q_lengths=None", _read_only
)
decode_attention_append = writers.define(
    "decode_attention_append",
    f"Tensor q, Tensor(c!) k, Tensor(d!) v, {_TENSORS}, Tensor? q_lengths, Tensor k_new, Tensor v_new, {_NUMBERS}",
    _run_operator,
    _append_in_steps,
)
_calls = plans.Plans(_plan_call, is_brief=True, growth=_growth(table_place=6))
call_decode = plans.eager(_calls, _dispatch)


def bind(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    window: int | None = None,
    softcap: float | None,
    scale: float | None,
) -> tuple[plans.Plan | None, plans.Arguments]:
    """An eager call's plan, if it has one, and the arguments that follow v. It serves any q, k and v like these."""
    others = None, lengths, None, page_table, None, 1.0, 1.0, None, None, None, window, softcap, scale, False, forced()
    return _calls.find((q, k, v, *others)), others


def _plan_merge(outs: Tensor, lses: Tensor, sinks: Tensor | None, forced: str) -> plans.Plan:
    parts = arguments.merge_attention(outs, lses, sinks)
    steps: Steps = select_steps(routes.MERGE_ATTENTION, routes.merge_facts(outs), outs.device, forced)
    run = steps.prepare_merge(parts) if outs.numel() else reference.merge
    return lambda each: run(Parts(*each[:3]))


def _merge_shapes(outs: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return outs.new_empty(outs.shape[1:]), outs.new_empty(outs.shape[1:4], dtype=torch.float32)


merge_attention = library.Operator(
    "merge_attention(Tensor outs, Tensor lses, Tensor? sinks, str forced) -> (Tensor, Tensor)",
    _plan_merge,
    _merge_shapes,
    is_brief=True,
)
call_merge = merge_attention.function(arguments.merge_attention)
