"""The `tileway::attention` operator: the block-sparse engine's forward, in which every tile meets every other."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tileway.ops import library, plans
from tileway.ops.attention import arguments, routes
from tileway.ops.block_sparse.interface import Forward, Mask, Settings, Steps
from tileway.ops.block_sparse.tiling import Tiling
from tileway.routing import select_steps

BLOCK = 64


def _plan(*values: Any) -> plans.Plan:
    # A traced graph can be called with other tensors than it was checked with, and the kernels trust them.
    call = library.without_autocast(_checked)(*values[:-1])
    q, k, facts = call.q, call.k, routes.facts(call)
    steps: Steps = select_steps(routes.ATTENTION, facts, q.device, values[-1])
    if q.numel() == 0 or k.numel() == 0:
        return lambda each: _shape(*each).zero_()
    queries, keys = Tiling.blocks(q.shape[1], BLOCK), Tiling.blocks(k.shape[1], BLOCK)
    settings = Settings(queries, keys, call.scale, allows_int8=facts.allows_int8)
    attend = steps.prepare_forward(_tensors(values), settings)
    return lambda each: attend(_tensors(each)).out


def _tensors(each: plans.Arguments) -> Forward:
    return Forward(each[0], each[1], each[2], Mask(keys=each[3]))


def _shape(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)


def _checked(q: Any, k: Any, v: Any, *options: Any) -> arguments.Attention:
    key_mask, scale, precision = options
    return arguments.attention(q, k, v, scale=scale, key_mask=key_mask, precision=precision)


attention = library.Operator(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? key_mask, float scale, str precision, str forced) -> Tensor",
    _plan,
    _shape,
)
call_attention = attention.function(_checked)
