"""The `tileway::attention` operator. It returns the output, and then the members of `Blocks` if they are asked for."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tileway.ops import library, plans
from tileway.ops.attention import arguments, blocks, grouping, routes
from tileway.ops.attention.arguments import Attention
from tileway.ops.attention.interface import BLOCK, Choice, Layout, Operands, Result, Run, Sparsity
from tileway.ops.block_sparse import interface as engine
from tileway.ops.block_sparse.interface import Forward, Mask, Settings
from tileway.ops.block_sparse.tiling import Tiling
from tileway.routing import select


def _plan(*values: Any) -> plans.Plan:
    # A traced graph can be called with other tensors than it was checked with, and the kernels trust them.
    call = library.without_autocast(_checked)(*values[:-1])
    route = select(routes.ATTENTION, routes.facts(call), call.q.device, values[-1]).route
    return _plan_sparse(call, route) if call.sparsity else _plan_dense(call, route)


def _plan_dense(call: Attention, route: str) -> plans.Plan:
    """Dense attention is the block-sparse engine's forward, in which every tile meets every other."""
    q, k = call.q, call.k
    if q.numel() == 0 or k.numel() == 0:
        return lambda each: [each[0].new_zeros(each[0].shape)]
    steps: engine.Steps = routes.ATTENTION.steps(route, q.device)
    queries, keys = Tiling.blocks(q.shape[1], BLOCK), Tiling.blocks(k.shape[1], BLOCK)
    settings = Settings(queries, keys, call.scale, allows_int8=call.precision == "int8")
    attend = steps.prepare_forward(_forward(call), settings)
    return lambda each: [attend(_forward(each)).out]


def _forward(each: plans.Arguments) -> Forward:
    return Forward(each[0], each[1], each[2], Mask(keys=each[3]))


def _plan_sparse(call: Attention, route: str) -> plans.Plan:
    queries, keys = _layouts(call)
    taken = _taken(call.sparsity, keys.ordinary_blocks)
    sparsity = Sparsity(queries, keys, taken, call.scale, call.precision == "int8", call.return_blocks, call.q.shape[3])
    if call.q.numel() == 0 or call.k.numel() == 0:
        attend = _prepare_empty(sparsity)
    else:
        attend = routes.prepare_sparse(route, Operands(*call[:4]), sparsity)

    def run(each: plans.Arguments) -> list[Tensor]:
        out, choice = attend(Operands(*each[:4]))
        return [out] if choice is None else [out, *blocks.of_choice(choice, queries.tokens, keys.tokens)]

    return run


def _taken(sparsity: float, ordinary_blocks: int) -> int:
    """`ceil((1 − sparsity) · N)`. In floats, `(1 − 0.7) · 10` is a little over 3, so the product is rounded first."""
    return min(max(math.ceil(round((1 - sparsity) * ordinary_blocks, 6)), 1), ordinary_blocks)


def _prepare_empty(sparsity: Sparsity) -> Run:
    """With no queries or no keys, the other side keeps its order, and the mask has no elements."""

    def run(x: Operands) -> Result:
        q, out = x.q, x.q.new_zeros(x.q.shape)
        if not sparsity.returns_choice:
            return out, None
        mask = q.new_empty(len(q), q.shape[2], sparsity.queries.blocks, sparsity.keys.blocks, dtype=torch.bool)
        queries, keys = grouping.in_order(q, sparsity.queries), grouping.in_order(x.k, sparsity.keys, x.key_mask)
        return out, Choice(queries, keys, mask)

    return run


def _layouts(call: Attention) -> tuple[Layout, Layout]:
    return Layout(call.q.shape[1], call.prefix, call.suffix), Layout(call.k.shape[1], call.prefix, call.suffix)


def _shapes(*values: Any) -> list[Tensor]:
    call = Attention(*values[:-1])
    q, (queries, keys) = call.q, _layouts(call)
    if not call.return_blocks:
        return [q.new_empty(q.shape)]
    query, key = (x.new_empty(x.shape[0], x.shape[2], x.shape[1], dtype=torch.int32) for x in (q, call.k))
    mask = q.new_empty(q.shape[0], q.shape[2], queries.blocks, keys.blocks, dtype=torch.bool)
    return [q.new_empty(q.shape), query, key, mask]


def _checked(q: Any, k: Any, v: Any, *options: Any) -> Attention:
    key_mask, scale, precision, sparsity, prefix, suffix, return_blocks = options
    sparse = {"sparsity": sparsity, "prefix": prefix, "suffix": suffix, "return_blocks": return_blocks}
    return arguments.attention(q, k, v, scale=scale, key_mask=key_mask, precision=precision, **sparse)


attention = library.Operator(
    "attention(Tensor q, Tensor k, Tensor v, Tensor? key_mask, float scale, str precision, float sparsity, "
    "SymInt prefix, SymInt suffix, bool return_blocks, str forced) -> Tensor[]",
    _plan,
    _shapes,
)
call_attention = attention.function(_checked)
