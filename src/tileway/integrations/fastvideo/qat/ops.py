"""The torch operators behind `attention`, on `[batch, seq, heads, dim]` tensors. Each chooses its route in its plan."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from tileway.integrations.fastvideo.qat import options, reference
from tileway.integrations.fastvideo.qat.options import Flags
from tileway.kernels_triton.qat.qat_schedules import TENSOR_MEMORY, Tile
from tileway.ops import library, plans
from tileway.ops.qat import ops, routes
from tileway.ops.qat.interface import Settings
from tileway.routing import Decision, hosts, select
from tileway.routing.devices import chip_of

Tensors = tuple[Tensor, ...]
_SETTINGS = "bool causal, float scale, SymInt kv_tile, str dv"


def operands(qkv: Tensors, flags: Flags) -> Tensors:
    """q, k and v as `attend` takes them: the tuned routes round them on their own, the general steps do not."""
    if not flags.IS_QAT or options.is_native(flags):
        return qkv
    return tuple(_rounded(x.transpose(1, 2), flags.use_global_sf_QKV).transpose(1, 2) for x in qkv)


def attend(qkv: Tensors, settings: Settings, flags: Flags, trains: bool, long: bool, forced: str) -> Tensors:
    """The fields of `Attended`. Without `long`, `triton_long` runs only if it is forced."""
    rounding = None if options.is_native(flags) else options.rounding(flags)
    return tuple(_forward(*qkv, *settings, rounding, trains, long, forced))


def attend_backward(
    tensors: Tensors, settings: Settings, flags: Flags, schedule: Sequence[int], forced: str
) -> Tensors:
    """dq, dk and dv. `schedule` is empty, or Triton's keys a tile and then each kernel's warps and stages on SM100."""
    rounding = None if options.is_native(flags) else options.rounding(flags, backward=True)
    return tuple(_backward(*tensors, *settings, rounding, list(schedule), forced))


def _decide(q: Tensor, k: Tensor, settings: Settings, forced: str) -> Decision:
    return select(routes.QAT_ATTENTION, routes.facts(q, k, settings), q.device, forced)


def _general_steps(q: Tensor, k: Tensor, settings: Settings, forced: str) -> Any:
    """There is no general cubin. With 32 keys a tile that route refuses, and the selector judges the others."""
    route = _decide(q, k, settings._replace(kv_tile=options.SIDE), forced).route
    return reference if route == "reference" else import_module("tileway.integrations.fastvideo.qat.triton")


def _round(x: Tensor, by_slabs: bool) -> Tensor:
    if not x.numel():
        return x.new_empty(x.shape)
    rounded = reference.scaled_quantize(x, options.SIDE, x.shape[3]) if by_slabs else reference.quantize(x)
    return rounded.to(x.dtype).contiguous()


def _plan_forward(q: Tensor, k: Tensor, _v: Tensor, *rest: Any) -> plans.Plan:
    *fields, rounding, trains, long, forced = rest
    settings = Settings(*fields)
    if rounding is None or not (q.numel() and k.numel()):
        forced = forced if long else hosts.avoiding(forced, "triton_long")
        return lambda each: tuple(ops.qat_attention(*each[:3], *settings, trains, forced))
    steps = _general_steps(q, k, settings, forced)

    def run(each: plans.Arguments) -> Tensors:
        out, high_precision, lse, row_max = steps.attend(each[:3], settings, rounding)
        return out, high_precision if trains else out.new_empty(0), lse, row_max

    return run


def _attend_shapes(q: Tensor, _k: Tensor, _v: Tensor, *rest: Any) -> Tensors:
    *_, trains, _, _ = rest
    lse, row_max = (q.new_empty(q.shape[:3], dtype=torch.float32) for _ in range(2))
    return q.new_empty(q.shape), q.new_empty(q.shape if trains else (0,)), lse, row_max


def _plan_backward(*values: Any) -> plans.Plan:
    """The tensors are `d_out`, then q, k and v, then the three that the forward saved."""
    (q, k), (*fields, rounding, schedule, forced) = values[1:3], values[7:]
    settings = Settings(*fields)
    if q.numel() and k.numel():
        if rounding is not None:
            steps = _general_steps(q, k, settings, forced)
            return lambda each: tuple(steps.attend_backward(each[0], each[1:4], *each[4:7], settings, rounding))
        if schedule and _decide(q, k, settings, forced).route.startswith("triton"):
            from tileway.ops.qat import triton

            tiles = triton.backward_tiles(q.device, q.shape[3], wide=schedule[0] == 128)
            if (chip_of(q.device).capability or (0,))[0] in TENSOR_MEMORY:
                tiles = Tile(*tiles[0][:2], *schedule[1:3]), Tile(*tiles[1][:2], *schedule[3:])
            return lambda each: triton.attend_backward(each[0], each[1:4], each[4], each[5], each[6], settings, tiles)
    return lambda each: tuple(ops.qat_attention_backward(*each[:7], *settings, forced))


_rounded = library.define(
    "fastvideo_qat_round(Tensor x, bool by_slabs) -> Tensor", _round, lambda x, _: x.new_empty(x.shape)
)
_forward = library.define(
    f"fastvideo_qat(Tensor q, Tensor k, Tensor v, {_SETTINGS}, int? rounding, bool trains, bool is_long, str forced) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    plans.Plans(_plan_forward).run,
    _attend_shapes,
)
_backward = library.define(
    "fastvideo_qat_backward(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor smooth, Tensor lse, Tensor row_max, "
    f"{_SETTINGS}, int? rounding, int[] schedule, str forced) -> (Tensor, Tensor, Tensor)",
    plans.Plans(_plan_backward).run,
    lambda _, q, k, v, *__: tuple(x.new_empty(x.shape) for x in (q, k, v)),
)
