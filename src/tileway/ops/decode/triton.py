"""The `triton` route: each step of `reference.py` as one launch of a kernel in `kernels_triton`. It copies nothing."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from tileway.kernels_triton.common.launch import form, launch, steps
from tileway.kernels_triton.decode import decode_schedules, merge_attention
from tileway.kernels_triton.decode.decode_attention import decode_attention
from tileway.kernels_triton.decode.decode_schedules import LOW, TALL
from tileway.kernels_triton.decode.heads import grain, pack, padded
from tileway.ops.decode.interface import Parts, Run, Settings, Tensors
from tileway.ops.decode.splits import FIXED_SPLITS, LEAST_CHUNK, splits
from tileway.ops.plans import as_is
from tileway.routing.devices import chip_of
from tileway.runtime import counters
from tileway.runtime.kernel import multiprocessors

_LARGEST_STEP = 64  # keys: a chunk starts on a whole step
_EVEN_WAVES = 4  # a sequence whose units fill the chip so many times leaves no processor idle for long


def prepare(tensors: Tensors, settings: Settings) -> Run:
    q, k, v, out, lse, lengths, starts, table, sinks, k_scale, v_scale, q_lengths, k_new, v_new = tensors
    (batch, tokens, heads, dim), (_, _, kv_heads, v_dim), device = q.shape, v.shape, q.device
    (capability, processors), group, is_paged = _chip(device), heads // kv_heads, table is not None
    width, vector = padded(v_dim), grain(v_dim, k.element_size())

    # Tall units read the cache less often, but one program joins all the parts of a unit, so they must be few.
    is_busy = batch * kv_heads * -(-tokens * group // TALL) * FIXED_SPLITS >= processors
    is_tall = tokens * group > 2 * LOW and (is_busy or settings.is_deterministic)
    rows = TALL if is_tall and decode_schedules.has_tall_units(capability[0], width) else LOW
    units, resident = batch * kv_heads * -(-tokens * group // rows), processors * (2 if width <= 128 else 1)
    floats = units * min(tokens * group, rows) * (width + decode_schedules.MARGIN)  # for each split
    is_ragged = lengths is not None and units < _EVEN_WAVES * resident * batch
    beyond_window = min(tokens, rows) + _LARGEST_STEP  # how many more keys than its window a unit may span

    q_steps, out_steps, k_new_steps, v_new_steps = (() if x is None else steps(x) for x in (q, out, k_new, v_new))
    scale_forms = _scale_form(k_scale), _scale_form(v_scale)
    forms = *map(form, (lengths, starts, table, sinks)), *scale_forms, form(q_lengths), int(lse is not None)
    numbers = settings.scale * settings.k_scale, settings.softcap or 0, settings.k_scale, settings.v_scale
    factors = tuple(map(float, numbers))
    constants = width, vector, dim - v_dim, is_paged, k.element_size() == 1 and capability >= (8, 9), rows
    schedule = partial(decode_schedules.schedule, capability[0], width, rows, is_paged)
    absent = q.new_empty(0, dtype=torch.float32)

    def run(each: Tensors) -> None:
        # The cache may have grown since the plan was made.
        k, v, table = each.k, each.v, each.page_table
        (pages, page_size, _, _), k_steps, v_steps = k.shape, steps(k), steps(v)
        capacity = page_size * (1 if table is None else table.shape[1])
        window = min(settings.window or capacity, capacity)
        keys = min(capacity, window + beyond_window)
        cuts = splits(units, keys + -keys % LEAST_CHUNK, resident, is_ragged, settings.is_deterministic)

        is_view = k_steps == v_steps and k.data_ptr() == v.data_ptr()
        has_values = dim == v_dim or not is_view
        columns = capacity if v_steps[1] == 1 and not is_paged else None
        step, warps, stages = schedule(has_values, is_transposed=columns is not None)

        cache = pack(_cache(k), k_steps, vector), pack(_cache(v), v_steps, vector) if has_values else None
        k_new = None if each.k_new is None else pack(each.k_new, k_new_steps, vector)
        v_new = None if each.v_new is None or is_view else pack(each.v_new, v_new_steps, vector)
        activations = pack(each.q, q_steps, vector), *cache, k_new, v_new, pack(each.out, out_steps, vector)
        scratch = _scratch(absent, units, floats * cuts.blocks) if cuts.blocks > 1 else (absent, absent)
        lse, *scalars = (absent if x is None else x for x in each[4:12])
        operands = *activations, lse, *scratch, *scalars, *forms
        table_row = 0 if table is None else table.stride(0) * table.element_size()
        sizes = table_row, tokens, kv_heads, group, v_dim, capacity, page_size, pages, window
        layout = *sizes, cuts.blocks, cuts.chunks, LEAST_CHUNK, columns, *factors, *constants, step
        launch(decode_attention, device, units * cuts.blocks, *operands, *layout, num_warps=warps, num_stages=stages)

    return run


def merge(tensors: Parts) -> tuple[Tensor, Tensor]:
    outs, lses, sinks = tensors
    (parts, _, tokens, heads, dim), (out_part, *out_steps) = outs.shape, steps(outs)
    out, lse = outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:], dtype=torch.float32)
    programs = -(-lse.numel() // merge_attention.ROWS.value) * -(-dim // merge_attention.WIDTH.value)
    inputs = (outs, *out_steps), out_part, lses, *steps(lses), lse if sinks is None else sinks, form(sinks)
    sizes = parts, lse.numel(), tokens, heads, dim
    launch(merge_attention.merge_attention, outs.device, programs, *inputs, out, lse, *sizes)
    return out, lse


prepare_merge = as_is(merge)


def _cache(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.element_size() == 1 else x


def _scale_form(scale: Tensor | None) -> int:
    """The kernel indexes a scale by KV head. With no axis, a single element has a stride of 0 and serves them all."""
    return form(scale.squeeze() if scale is not None else None)


def _scratch(like: Tensor, units: int, floats: int) -> tuple[Tensor, Tensor | int]:
    """Room for the partial results, and a counter for each unit."""
    if like.is_cuda and units <= counters.MOST:
        return like.new_empty(floats), counters.address(like.get_device(), units)
    return like.new_empty(floats), like.new_zeros(units, dtype=torch.int32)


def _chip(device: torch.device) -> tuple[tuple[int, int], int]:
    """Its capability and its processors. The interpreter stands for an A100, whose kernels decode fp8 themselves."""
    capability = chip_of(device).capability
    return ((8, 0), 108) if capability is None else (capability, multiprocessors(device))
