"""The `tileway::vsa` operator and its backward, written once over the steps that every route provides."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileway.ops import library
from tileway.ops.block_sparse import bits
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.operands import wide
from tileway.ops.vsa import arguments, routes
from tileway.ops.vsa.interface import Attended, Gated, Pattern, backend
from tileway.routing import Decision, select

Ints = Sequence[int]

_recheck = library.without_autocast(arguments.vsa)


class Forward(NamedTuple):
    """The output, and what the backward needs on any route. A tensor that it will not need is empty."""

    out: Tensor
    chosen: Tensor  # bit rows
    lse: Tensor
    sparse: Tensor  # `out` without the gated term
    means: Tensor  # of q, k and v, stacked
    coarse: Tensor
    coarse_lse: Tensor


def _forward(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, mask: Tensor | None, gate_number: float, grid: Ints,
    tile: Ints, prefix: Ints, sparsity: float | None, topk: int | None, scale: float, trains: bool, forced: str,
) -> Forward:  # fmt: skip
    # A traced graph can be called with other shapes than it was checked with, and the kernels trust them.
    given = {"sparsity": sparsity, "topk": topk, "mask": mask, "gate": gate_number if gate is None else gate}
    _recheck(q, k, v, grid=grid, tile=tile, prefix=prefix, **given)
    tiling = Tiling(tuple(grid), tuple(tile), tuple(prefix))
    is_gated = gate is not None or gate_number != 0
    call = routes.vsa_facts(q, tiling, is_gated=is_gated, is_masked=mask is not None)
    decision = select(routes.VSA, call, q.device, forced)
    if q.numel() == 0:
        return _shapes(q, k, v, gate, mask, gate_number, grid, tile, prefix, sparsity, topk, scale, trains, forced)
    steps = backend(decision.route)

    means = q.new_empty(0)
    if call.takes_means:
        means = backend(decision.route_of("block_mean")).tile_mean((q, k, v) if is_gated else (q, k), tiling, None)
    chosen = steps.pack(mask) if mask is not None else _choose(decision, means, tiling, sparsity, topk, scale)
    pattern = Pattern(tiling, tiling, chosen)
    if not is_gated:
        out, lse, _ = steps.attend((q, k, v), pattern, scale)
        return Forward(out, chosen, lse, *(q.new_empty(0) for _ in range(4)))

    _, coarse_lse, coarse = steps.attend(means.unbind(), _coarse_pattern(tiling), scale, bare=wide(q.dtype))
    assert coarse is not None
    gated = Gated(gate_number if gate is None else gate, coarse)
    out, lse, sparse = steps.attend((q, k, v), pattern, scale, gated, bare=q.dtype if trains else None)
    return Forward(out, chosen, lse, q.new_empty(0) if sparse is None else sparse, means, coarse, coarse_lse)


def _choose(
    decision: Decision, means: Tensor, tiling: Tiling, sparsity: float | None, topk: int | None, scale: float
) -> Tensor:
    """Prefix tiles take all. A video tile takes the prefix and its best video tiles."""
    _, batch, tiles, heads, _ = means.shape
    always, videos = tiling.num_prefix_tiles, tiling.num_video_tiles
    if topk is None:
        assert sparsity is not None
        topk = max(math.ceil((1 - sparsity) * videos), 1)
    chosen = means.new_full((batch, heads, tiles, bits.words(tiles)), -1, dtype=torch.int32)
    if topk < videos:
        choose = backend(decision.route_of("topk_mask")).choose
        # So many rows of fp32 scores take half the output's memory, whatever the length.
        step = max(tiling.num_tokens * means.shape[-1] // (4 * videos), 64)
        for start in range(always, tiles, step):
            rows = slice(start, start + step)
            choose(means[0, :, rows], means[1, :, always:], scale, topk, always, chosen[:, :, rows])
    return chosen


def _coarse_pattern(tiling: Tiling) -> Pattern:
    """The coarse branch is dense attention with one token for each tile."""
    means = Tiling.blocks(tiling.num_tiles, 64)
    return Pattern(means, means)


def _shapes(
    q: Tensor, _k: Tensor, _v: Tensor, gate: Tensor | None, mask: Tensor | None, gate_number: float, grid: Ints,
    tile: Ints, prefix: Ints, _sparsity: float | None, _topk: int | None, _scale: float, trains: bool, _forced: str,
) -> Forward:  # fmt: skip
    batch, tokens, heads, dim = q.shape
    tiles = Tiling(tuple(grid), tuple(tile), tuple(prefix)).num_tiles
    rows = (batch, heads) if mask is None else mask.shape[:2]
    out, lse = q.new_empty(q.shape), q.new_empty(batch, tokens, heads, dtype=torch.float32)
    chosen = q.new_empty(*rows, tiles, bits.words(tiles), dtype=torch.int32)
    if gate is None and gate_number == 0:
        return Forward(out, chosen, lse, *(q.new_empty(0) for _ in range(4)))
    means = q.new_empty(3, batch, tiles, heads, dim)
    coarse, coarse_lse = q.new_empty(means.shape[1:], dtype=wide(q.dtype)), lse.new_empty(batch, tiles, heads)
    return Forward(out, chosen, lse, q.new_empty(q.shape if trains else 0), means, coarse, coarse_lse)


def _backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, chosen: Tensor, lse: Tensor, sparse: Tensor,
    means: Tensor, coarse: Tensor, coarse_lse: Tensor, gate_number: float, grid: Ints, tile: Ints, prefix: Ints,
    scale: float, forced: str, wants_gate: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    if q.numel() == 0:
        return _gradient_shapes(d_out, wants_gate)
    tiling = Tiling(tuple(grid), tuple(tile), tuple(prefix))
    steps = backend(
        select(routes.VSA, routes.vsa_facts(q, tiling, is_gated=False, is_masked=True), q.device, forced).route
    )
    d_means = d_gate = None
    if gate is not None or gate_number != 0:
        gated = Gated(gate_number if gate is None else gate, coarse)
        d_coarse, d_gate = steps.gate_backward(d_out, gated, tiling, wants_gate)
        result = Attended(coarse.to(q.dtype), coarse_lse)
        d_means = steps.attend_backward(d_coarse, means.unbind(), result, _coarse_pattern(tiling), scale)
    pattern = Pattern(tiling, tiling, chosen)
    if sparse.numel() == 0:  # the graph was exported for inference
        sparse = steps.attend((q, k, v), pattern, scale).out
    grads = steps.attend_backward(d_out, (q, k, v), Attended(sparse, lse), pattern, scale, d_means)
    return *grads, q.new_empty(0) if d_gate is None else d_gate


def _gradient_shapes(d_out: Tensor, *args: Any) -> tuple[Tensor, ...]:
    wants_gate = args[-1]
    return *(d_out.new_empty(d_out.shape) for _ in range(3)), d_out.new_empty(d_out.shape if wants_gate else 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    q, k, v, gate, _, gate_number, grid, tile, prefix, _, _, scale, _, forced = inputs
    result = Forward(*output)
    is_gated = gate is not None or gate_number != 0
    ctx.save_for_backward(q, k, v, gate, *result._replace(sparse=result.sparse if is_gated else result.out)[1:])
    ctx.settings = gate_number, grid, tile, prefix, scale, forced
    ctx.mark_non_differentiable(*result[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_out: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * 14
    wants_gate = ctx.needs_input_grad[3]
    dq, dk, dv, d_gate = vsa_backward(d_out, *ctx.saved_tensors, *ctx.settings, wants_gate)
    return dq, dk, dv, d_gate if wants_gate else None, *(None,) * 10


vsa = library.define(
    "vsa(Tensor q, Tensor k, Tensor v, Tensor? gate, Tensor? mask, float gate_number, SymInt[] grid, SymInt[] tile, "
    "SymInt[] prefix, float? sparsity, SymInt? topk, float scale, bool trains, str forced) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _shapes,
)
vsa_backward = library.define(
    "vsa_backward(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor? gate, Tensor chosen, Tensor lse, Tensor sparse, "
    "Tensor means, Tensor coarse, Tensor coarse_lse, float gate_number, SymInt[] grid, SymInt[] tile, SymInt[] prefix, "
    "float scale, str forced, bool wants_gate) -> (Tensor, Tensor, Tensor, Tensor)",
    _backward,
    _gradient_shapes,
)
library.differentiate(vsa, _save, _gradients, vsa_backward)
