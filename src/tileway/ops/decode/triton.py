"""The `triton` route: each step of `reference.py` as one launch of a kernel in `kernels_triton`. It copies nothing."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from tileway.kernels_triton.common.launch import form, launch, steps
from tileway.kernels_triton.decode import decode_schedules, merge_attention
from tileway.kernels_triton.decode.decode_attention import decode_attention
from tileway.kernels_triton.decode.decode_schedules import LOW, TALL
from tileway.ops.decode.interface import Parts, Run, Settings, Tensors
from tileway.ops.decode.splits import FIXED_SPLITS, LEAST_CHUNK, splits
from tileway.ops.plans import as_is
from tileway.routing.devices import chip_of
from tileway.runtime import counters
from tileway.runtime.kernel import multiprocessors

_LARGEST_STEP = 64  # keys: a chunk starts on a whole step


def prepare(tensors: Tensors, settings: Settings) -> Run:
    q, k, v, out, lse, lengths, _, table, *_ = tensors
    (batch, tokens, heads, dim), (pages, _, kv_heads, width), device = q.shape, v.shape, q.device
    (capability, processors), group, is_paged = _chip(device), heads // kv_heads, table is not None

    # Tall units read the cache less often, but one program joins all the parts of a unit, so they must be few.
    is_busy = batch * kv_heads * -(-tokens * group // TALL) * FIXED_SPLITS >= processors
    is_tall = tokens * group > 2 * LOW and (is_busy or settings.is_deterministic)
    rows = TALL if is_tall and decode_schedules.has_tall_units(capability[0], width) else LOW
    units, resident = batch * kv_heads * -(-tokens * group // rows), processors * (2 if width <= 128 else 1)
    floats = units * min(tokens * group, rows) * (width + decode_schedules.MARGIN)  # for each split

    q_steps, out_steps, is_ragged = steps(q), steps(out), lengths is not None
    forms = *map(form, tensors[5:]), int(lse is not None)
    factors = float(settings.scale * settings.k_scale), float(settings.softcap or 0), float(settings.v_scale)
    constants = width, dim - width, is_paged, k.element_size() == 1 and capability >= (8, 9), rows
    schedule = partial(decode_schedules.schedule, capability[0], width, rows, is_paged)
    absent = q.new_empty(0, dtype=torch.float32)

    def run(each: Tensors) -> None:
        # The cache may have grown since the plan was made.
        k, v, table = each.k, each.v, each.page_table
        page_size, k_steps, v_steps = k.shape[1], steps(k), steps(v)
        capacity = page_size * (1 if table is None else table.shape[1])
        window = min(settings.window or capacity, capacity)
        keys = min(capacity, window + tokens + _LARGEST_STEP)
        cuts = splits(units, keys + -keys % LEAST_CHUNK, resident, is_ragged, settings.is_deterministic)

        has_values = dim == width or k_steps != v_steps or k.data_ptr() != v.data_ptr()
        columns = capacity if v_steps[1] == 1 and not is_paged else None
        step, warps, stages = schedule(has_values, is_transposed=columns is not None)
        cache = (_cache(k), *k_steps), (_cache(v), *v_steps) if has_values else None
        scratch = _scratch(absent, units, floats * cuts.blocks) if cuts.blocks > 1 else (absent, absent)
        lse, *scalars = (absent if x is None else x for x in each[4:])
        operands = (each.q, *q_steps), *cache, (each.out, *out_steps), lse, *scratch, *scalars, *forms
        table_row = 0 if table is None else table.stride(0) * table.element_size()
        sizes = table_row, tokens, kv_heads, group, capacity, page_size, pages, window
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


def _scratch(like: Tensor, units: int, floats: int) -> tuple[Tensor, Tensor | int]:
    """Room for the partial results, and a counter for each unit."""
    if like.is_cuda and units <= counters.MOST:
        return like.new_empty(floats), counters.address(like.get_device(), units)
    return like.new_empty(floats), like.new_zeros(units, dtype=torch.int32)


def _chip(device: torch.device) -> tuple[tuple[int, int], int]:
    """Its capability and its processors. The interpreter stands for an A100, whose kernels decode fp8 themselves."""
    capability = chip_of(device).capability
    return ((8, 0), 108) if capability is None else (capability, multiprocessors(device))
