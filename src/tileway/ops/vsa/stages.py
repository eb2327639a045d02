"""The torch operators of the stages, which work on tensors that are already in tile order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileway.ops import library
from tileway.ops.block_sparse import bits
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.operands import bounded
from tileway.ops.vsa import arguments, routes
from tileway.ops.vsa.interface import Attended, Backend, Pattern, backend
from tileway.routing import Operation, select

_recheck = library.without_autocast(arguments.block_sparse_attention)


def _steps(operation: Operation[routes.Call], x: Tensor, tokens: int, forced: str) -> Backend:
    return backend(select(operation, routes.facts(x, tokens), x.device, forced).route)


def _sizes(name: str, sizes: Tensor | None, block: int) -> Tensor | None:
    return None if sizes is None else bounded(name, sizes, 0, block)


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, kv_sizes: Tensor | None, block: int, scale: float, forced: str
) -> tuple[Tensor, Tensor, Tensor]:
    _recheck(q, k, v, mask, block=block, kv_sizes=kv_sizes)  # for a traced graph
    steps = _steps(routes.BLOCK_SPARSE_ATTENTION, q, max(q.shape[1], k.shape[1]), forced)
    sizes = _sizes("kv_sizes", kv_sizes, block)
    if q.numel() == 0 or k.numel() == 0:
        out, lse, chosen = _attention_shapes(q, k, v, mask)
        return out.zero_(), lse.fill_(-math.inf), chosen
    chosen = steps.pack(mask)
    pattern = Pattern(Tiling.blocks(q.shape[1], block), Tiling.blocks(k.shape[1], block), chosen, sizes)
    return *steps.attend((q, k, v), pattern, scale)[:2], chosen


def _attention_shapes(q: Tensor, _k: Tensor, _v: Tensor, mask: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    chosen = q.new_empty(*mask.shape[:3], bits.words(mask.shape[3]), dtype=torch.int32)
    return q.new_empty(q.shape), q.new_empty(q.shape[:3], dtype=torch.float32), chosen


def _attention_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, kv_sizes: Tensor | None, out: Tensor, lse: Tensor, chosen: Tensor,
    block: int, scale: float, forced: str,
) -> tuple[Tensor, ...]:  # fmt: skip
    if q.numel() == 0 or k.numel() == 0:
        return tuple(x.new_zeros(x.shape) for x in (q, k, v))
    steps = _steps(routes.BLOCK_SPARSE_ATTENTION, q, max(q.shape[1], k.shape[1]), forced)
    sizes = _sizes("kv_sizes", kv_sizes, block)
    pattern = Pattern(Tiling.blocks(q.shape[1], block), Tiling.blocks(k.shape[1], block), chosen, sizes)
    return steps.attend_backward(d_out, (q, k, v), Attended(out, lse), pattern, scale)


def _attention_save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    q, k, v, _, kv_sizes, *ctx.settings = inputs
    ctx.save_for_backward(q, k, v, kv_sizes, *output)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _attention_gradients(ctx: Any, d_out: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * 8
    return *block_sparse_attention_backward(d_out, *ctx.saved_tensors, *ctx.settings), *(None,) * 5


block_sparse_attention = library.define(
    "block_sparse_attention(Tensor q, Tensor k, Tensor v, Tensor mask, Tensor? kv_sizes, SymInt block, float scale, "
    "str forced) -> (Tensor, Tensor, Tensor)",
    _attention,
    _attention_shapes,
)
block_sparse_attention_backward = library.define(
    "block_sparse_attention_backward(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor? kv_sizes, Tensor out, "
    "Tensor lse, Tensor chosen, SymInt block, float scale, str forced) -> (Tensor, Tensor, Tensor)",
    _attention_backward,
    lambda _, q, k, v, *__: tuple(x.new_empty(x.shape) for x in (q, k, v)),
)
library.differentiate(block_sparse_attention, _attention_save, _attention_gradients, block_sparse_attention_backward)


def _mean(x: Tensor, sizes: Tensor | None, block: int, forced: str) -> Tensor:
    arguments.block_mean(x, block=block, sizes=sizes)
    steps, sizes = _steps(routes.BLOCK_MEAN, x, x.shape[1], forced), _sizes("sizes", sizes, block)
    if x.numel() == 0:
        return _mean_shape(x, sizes, block, forced)
    # A view would keep autograd from letting the caller write to the result.
    return steps.tile_mean((x,), Tiling.blocks(x.shape[1], block), sizes)[0].detach()


def _mean_shape(x: Tensor, _sizes: Tensor | None, block: int, _forced: str) -> Tensor:
    return x.new_empty(x.shape[0], x.shape[1] // block, *x.shape[2:])


def _mean_backward(d_mean: Tensor, sizes: Tensor | None, block: int, forced: str) -> Tensor:
    if d_mean.numel() == 0:
        return _mean_gradient_shape(d_mean, sizes, block, forced)
    tokens = d_mean.shape[1] * block
    steps = _steps(routes.BLOCK_MEAN, d_mean, tokens, forced)
    return steps.tile_mean_backward(d_mean, Tiling.blocks(tokens, block), _sizes("sizes", sizes, block))


def _mean_gradient_shape(d_mean: Tensor, _sizes: Tensor | None, block: int, _forced: str) -> Tensor:
    return d_mean.new_empty(d_mean.shape[0], d_mean.shape[1] * block, *d_mean.shape[2:])


def _mean_save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:  # passed by name
    _, sizes, *ctx.settings = inputs
    ctx.save_for_backward(sizes)


def _mean_gradients(ctx: Any, d_mean: Tensor) -> tuple[Tensor | None, ...]:
    return block_mean_backward(d_mean, *ctx.saved_tensors, *ctx.settings), None, None, None


block_mean = library.define(
    "block_mean(Tensor x, Tensor? sizes, SymInt block, str forced) -> Tensor", _mean, _mean_shape
)
block_mean_backward = library.define(
    "block_mean_backward(Tensor d_mean, Tensor? sizes, SymInt block, str forced) -> Tensor",
    _mean_backward,
    _mean_gradient_shape,
)
library.differentiate(block_mean, _mean_save, _mean_gradients, block_mean_backward)


def _topk(scores: Tensor, k: int, forced: str) -> Tensor:
    steps = backend(select(routes.TOPK_MASK, routes.topk_facts(scores), scores.device, forced).route)
    return _topk_shape(scores).zero_() if scores.numel() == 0 or k == 0 else steps.topk_mask(scores, k)


def _topk_shape(scores: Tensor, *_: object) -> Tensor:
    return scores.new_empty(scores.shape, dtype=torch.bool)


topk_mask = library.define("topk_mask(Tensor scores, SymInt k, str forced) -> Tensor", _topk, _topk_shape)
