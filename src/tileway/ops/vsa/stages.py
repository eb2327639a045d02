"""The torch operators of the stages, which work on tensors that are already in tile order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileway.ops import library, plans
from tileway.ops.block_sparse import interface as engine
from tileway.ops.block_sparse import masks
from tileway.ops.block_sparse.interface import Backward, Forward, Mask, Settings
from tileway.ops.block_sparse.routes import facts
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.operands import bounded
from tileway.ops.vsa import arguments, routes
from tileway.ops.vsa.interface import Steps
from tileway.routing import select_steps


def _sizes(name: str, sizes: Tensor | None, block: int) -> Tensor | None:
    return None if sizes is None else bounded(name, sizes, 0, block)


# block_sparse_attention


def _engine(
    q: Tensor, k: Tensor, block: int, scale: float, forced: str, *, precision: str = "full"
) -> tuple[engine.Steps, Settings]:
    call = facts(q, max(q.shape[1], k.shape[1]), precision)
    steps = select_steps(routes.BLOCK_SPARSE_ATTENTION, call, q.device, forced)
    queries, keys = Tiling.blocks(q.shape[1], block), Tiling.blocks(k.shape[1], block)
    return steps, Settings(queries, keys, scale, allows_int8=call.allows_int8)


def _plan_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    kv_sizes: Tensor | None,
    block: int,
    scale: float,
    forced: str,
    precision: str = "full",
) -> plans.Plan:
    check = library.without_autocast(arguments.block_sparse_attention)
    check(q, k, v, mask, block=block, kv_sizes=kv_sizes, precision=precision)
    steps, settings = _engine(q, k, block, scale, forced, precision=precision)
    if q.numel() == 0 or k.numel() == 0:
        return _attend_to_nothing
    pack = steps.prepare_pack(mask)
    attend = steps.prepare_forward(Forward(q, k, v, Mask(_bit_rows(mask), kv_sizes)), settings)

    def run(each: plans.Arguments) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, mask, kv_sizes = each[:5]
        sizes = _sizes("kv_sizes", kv_sizes, block)
        chosen = pack(mask)
        out, lse, _ = attend(Forward(q, k, v, Mask(chosen, sizes)))
        return out, lse, chosen

    return run


def _attend_to_nothing(each: plans.Arguments) -> tuple[Tensor, Tensor, Tensor]:
    _sizes("kv_sizes", each[4], each[5])
    out, lse, chosen = _attention_shapes(*each)
    return out.zero_(), lse.fill_(-math.inf), chosen


def _bit_rows(mask: Tensor) -> Tensor:
    return mask.new_empty(*mask.shape[:3], masks.words(mask.shape[3]), dtype=torch.int32)


def _attention_shapes(q: Tensor, _k: Tensor, _v: Tensor, mask: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32), _bit_rows(mask)


def _plan_attention_backward(*values: Any) -> plans.Plan:
    d_out, q, k, v, kv_sizes, out, lse, chosen, block, scale, forced = values
    if q.numel() == 0 or k.numel() == 0:
        return lambda each: tuple(x.new_zeros(x.shape) for x in each[1:4])
    steps, settings = _engine(q, k, block, scale, forced)
    differentiate = steps.prepare_backward(Backward(d_out, q, k, v, out, lse, Mask(chosen, kv_sizes)), settings)

    def run(each: plans.Arguments) -> tuple[Tensor, ...]:
        d_out, q, k, v, kv_sizes, out, lse, chosen = each[:8]
        return differentiate(Backward(d_out, q, k, v, out, lse, Mask(chosen, _sizes("kv_sizes", kv_sizes, block))))

    return run


def _attention_save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    q, k, v, _, kv_sizes, block, scale, forced, *precision = inputs
    if "int8" in precision:
        raise arguments.int8_has_no_gradients("block_sparse_attention")
    ctx.settings = block, scale, forced
    ctx.save_for_backward(q, k, v, kv_sizes, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _attention_gradients(ctx: Any, d_out: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * 9
    return *block_sparse_attention_backward(d_out, *ctx.saved_tensors, *ctx.settings), *(None,) * 6


def _checked_attention(q: Any, k: Any, v: Any, mask: Any, kv_sizes: Any, *options: Any) -> Sequence[Any]:
    block, scale, return_lse, precision = options
    call = arguments.block_sparse_attention(
        q, k, v, mask, block=block, kv_sizes=kv_sizes, scale=scale, return_lse=return_lse, precision=precision
    )
    return *call, precision


block_sparse_attention = library.Operator(
    "block_sparse_attention(Tensor q, Tensor k, Tensor v, Tensor mask, Tensor? kv_sizes, SymInt block, float scale, "
    "str forced, str precision='full') -> (Tensor, Tensor, Tensor)",
    _plan_attention,
    _attention_shapes,
)
block_sparse_attention_backward = library.Operator(
    "block_sparse_attention_backward(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor? kv_sizes, Tensor out, "
    "Tensor lse, Tensor chosen, SymInt block, float scale, str forced) -> (Tensor, Tensor, Tensor)",
    _plan_attention_backward,
    lambda _, q, k, v, *__: tuple(x.new_empty(x.shape) for x in (q, k, v)),
)
block_sparse_attention.differentiate(_attention_gradients, _attention_save, block_sparse_attention_backward)
call_attention = block_sparse_attention.function(_checked_attention, after_forced=1)


# block_mean


def _plan_mean(x: Tensor, sizes: Tensor | None, block: int, forced: str) -> plans.Plan:
    arguments.block_mean(x, block=block, sizes=sizes)
    steps: Steps = select_steps(routes.BLOCK_MEAN, facts(x, x.shape[1]), x.device, forced)
    pool = steps.prepare_mean(((x,), sizes), Tiling.blocks(x.shape[1], block)) if x.numel() else None

    def run(each: plans.Arguments) -> Tensor:
        sizes = _sizes("sizes", each[1], block)
        # Without `detach`, autograd would not let the caller write to the view.
        return pool((each[:1], sizes))[0].detach() if pool else _mean_shape(*each)

    return run


def _mean_shape(x: Tensor, _sizes: Tensor | None, block: int, _forced: str) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] // block, *x.shape[2:])


def _plan_mean_backward(d_mean: Tensor, sizes: Tensor | None, block: int, forced: str) -> plans.Plan:
    if d_mean.numel() == 0:
        return lambda each: _mean_gradient_shape(*each)
    tokens = d_mean.shape[1] * block
    steps: Steps = select_steps(routes.BLOCK_MEAN, facts(d_mean, tokens), d_mean.device, forced)
    spread = steps.prepare_mean_backward(((d_mean,), sizes), Tiling.blocks(tokens, block))
    return lambda each: spread((each[:1], _sizes("sizes", each[1], block)))


def _mean_gradient_shape(d_mean: Tensor, _sizes: Tensor | None, block: int, _forced: str) -> Tensor:
    return d_mean.new_empty(d_mean.shape[0], d_mean.shape[1] * block, *d_mean.shape[2:])


def _mean_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:  # Torch passes `output` by name.
    _, sizes, *ctx.settings = inputs
    ctx.save_for_backward(sizes)


def _mean_gradients(ctx: Any, d_mean: Tensor) -> tuple[Tensor | None, ...]:
    return block_mean_backward(d_mean, *ctx.saved_tensors, *ctx.settings), None, None, None


def _checked_mean(x: Any, sizes: Any, block: Any) -> Sequence[Any]:
    return arguments.block_mean(x, block=block, sizes=sizes)


block_mean = library.Operator(
    "block_mean(Tensor x, Tensor? sizes, SymInt block, str forced) -> Tensor", _plan_mean, _mean_shape
)
block_mean_backward = library.Operator(
    "block_mean_backward(Tensor d_mean, Tensor? sizes, SymInt block, str forced) -> Tensor",
    _plan_mean_backward,
    _mean_gradient_shape,
)
block_mean.differentiate(_mean_gradients, _mean_save, block_mean_backward)
call_mean = block_mean.function(_checked_mean)


# topk_mask


def _plan_topk(scores: Tensor, k: int, forced: str) -> plans.Plan:
    steps: Steps = select_steps(routes.TOPK_MASK, routes.topk_facts(scores), scores.device, forced)
    if scores.numel() == 0 or k == 0:
        return lambda each: _topk_shape(*each).zero_()
    best = steps.prepare_topk(scores, k)
    return lambda each: best(each[0])


def _topk_shape(scores: Tensor, *_: object) -> Tensor:
    return scores.new_empty(scores.shape, dtype=torch.bool)


topk_mask = library.Operator("topk_mask(Tensor scores, SymInt k, str forced) -> Tensor", _plan_topk, _topk_shape)
call_topk = topk_mask.function(arguments.topk_mask)
