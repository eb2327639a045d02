"""The `tileway::vsa` operator and its backward, planned once over the steps that every route provides."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileway.ops import library, plans
from tileway.ops.block_sparse import interface as engine
from tileway.ops.block_sparse import masks
from tileway.ops.block_sparse.interface import Backward, Forward, Mask, Settings
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.operands import Output, wide
from tileway.ops.vsa import arguments, routes
from tileway.ops.vsa.arguments import Vsa
from tileway.ops.vsa.interface import Gate, Gated, Steps, Top
from tileway.routing import select


class Results(NamedTuple):
    """The output, and what the backward needs on any route. A tensor that it will not need is empty."""

    out: Tensor
    chosen: Tensor  # bit rows
    lse: Tensor
    ungated: Tensor
    means: Tensor  # of q, k and v, stacked
    coarse: Tensor
    coarse_lse: Tensor


class _Options(NamedTuple):
    """The operator's arguments after those of `Vsa`."""

    trains: bool
    forced: str
    precision: str = "full"  # The dispatcher leaves it out when it has its default.


def _plan_forward(*values: Any) -> plans.Plan:
    call, (trains, forced, precision) = Vsa(*values[:12]), _Options(*values[12:])
    arguments.vsa_operator(call, precision)
    (q, k, v, gate, mask), tiling, device = call[:5], call.tiling, call.q.device
    facts = routes.vsa_facts(q, tiling, is_gated=call.is_gated, is_masked=mask is not None, precision=precision)
    decision = select(routes.VSA, facts, device, forced)
    if q.numel() == 0:
        return lambda each: _shapes(*each)
    steps: engine.Steps = routes.VSA.steps(decision.route, device)
    nothing = Output(q, (0,)).new

    # The steps are prepared on stand-ins for what the steps before them will give.
    pooled = 3 if call.is_gated else 2
    means = q.new_empty(pooled, q.shape[0], tiling.num_tiles, *q.shape[2:])
    bits = _bit_rows(call)
    pool = None
    if facts.takes_means:
        pool = routes.BLOCK_MEAN.steps(decision.route_of("block_mean"), device).prepare_mean(
            (call[:pooled], None), tiling
        )
    if mask is None:
        choose = _plan_choice(routes.TOPK_MASK.steps(decision.route_of("topk_mask"), device), call, means, bits)
    else:
        choose = steps.prepare_pack(mask)

    coarse = attend_means = None
    if call.is_gated:
        coarse = means.new_empty(means.shape[1:], dtype=wide(q.dtype))
        settings = _coarse_settings(tiling, call.scale)._replace(ungated=coarse.dtype)
        attend_means = steps.prepare_forward(Forward(means[0], means[1], means[2]), settings)
    ungated = q.dtype if trains and call.is_gated else None
    settings = Settings(tiling, tiling, call.scale, call.gate_number, ungated, facts.allows_int8)
    attend = steps.prepare_forward(Forward(q, k, v, Mask(bits), gate, coarse), settings)

    def run(each: plans.Arguments) -> Results:
        q, k, v, gate, mask = each[:5]
        means: Any = pool((each[:pooled], None)) if pool else None
        chosen = choose(means if mask is None else mask)
        if attend_means is None:
            out, lse, _ = attend(Forward(q, k, v, Mask(chosen)))
            return Results(out, chosen, lse, nothing(), nothing(), nothing(), nothing())
        _, coarse_lse, coarse = attend_means(Forward(*means.unbind()))
        assert coarse is not None
        out, lse, ungated = attend(Forward(q, k, v, Mask(chosen), gate, coarse))
        return Results(out, chosen, lse, nothing() if ungated is None else ungated, means, coarse, coarse_lse)

    return run


def _plan_choice(steps: Steps, call: Vsa, means: Tensor, bits: Tensor) -> Callable[[Tensor], Tensor]:
    """From the means to the bit rows. Prefix tiles take all. A video tile takes the prefix and its best video tiles."""
    tiling, topk = call.tiling, call.topk
    always, videos, tiles = tiling.num_prefix_tiles, tiling.num_video_tiles, tiling.num_tiles
    if topk is None:
        assert call.sparsity is not None
        topk = max(math.ceil((1 - call.sparsity) * videos), 1)
    # So many rows of fp32 scores take half the output's memory, whatever the length.
    step = max(tiling.num_tokens * means.shape[-1] // (4 * videos), 64)
    chunks = [range(start, min(start + step, tiles)) for start in range(always, tiles, step)] if topk < videos else []
    choices = [steps.prepare_choice((means, bits), Top(rows, always, topk, call.scale)) for rows in chunks]
    new_bits = Output(bits, bits.shape).new

    def run(each: Tensor) -> Tensor:
        chosen = new_bits().fill_(-1) if always or not choices else new_bits()
        for choose in choices:
            choose((each, chosen))
        return chosen

    return run


def _coarse_settings(tiling: Tiling, scale: float) -> Settings:
    """The coarse branch is dense attention with one token for each tile."""
    means = Tiling.blocks(tiling.num_tiles, 64)
    return Settings(means, means, scale)


def _bit_rows(call: Vsa) -> Tensor:
    q, tiles = call.q, call.tiling.num_tiles
    outer = (q.shape[0], q.shape[2]) if call.mask is None else call.mask.shape[:2]
    return q.new_empty(*outer, tiles, masks.words(tiles), dtype=torch.int32)


def _shapes(*values: Any) -> Results:
    call, trains = Vsa(*values[:12]), _Options(*values[12:]).trains
    q, tiles = call.q, call.tiling.num_tiles
    batch, tokens, heads, dim = q.shape
    out, chosen, lse = q.new_empty(q.shape), _bit_rows(call), q.new_empty(batch, tokens, heads, dtype=torch.float32)
    if not call.is_gated:
        return Results(out, chosen, lse, *(q.new_empty(0) for _ in range(4)))
    means = q.new_empty(3, batch, tiles, heads, dim)
    coarse, coarse_lse = q.new_empty(means.shape[1:], dtype=wide(q.dtype)), lse.new_empty(batch, tiles, heads)
    return Results(out, chosen, lse, q.new_empty(q.shape if trains else 0), means, coarse, coarse_lse)


def _plan_backward(*values: Any) -> plans.Plan:
    d_out, q, k, v, gate, chosen, lse, ungated, means, coarse, coarse_lse = values[:11]
    gate_number, grid, tile, prefix, scale, forced, wants_gate = values[11:]
    if q.numel() == 0:
        return lambda each: _gradient_shapes(*each)
    tiling, device = Tiling(tuple(grid), tuple(tile), tuple(prefix)), q.device
    route = select(routes.VSA, routes.vsa_facts(q, tiling, is_gated=False, is_masked=True), device, forced).route
    steps: engine.Steps = routes.VSA.steps(route, device)
    settings, nothing = Settings(tiling, tiling, scale), Output(q, (0,)).new

    d_means = through_gate = through_means = None
    if gate is not None or gate_number != 0:
        gating = Gate(tiling, gate_number, wants_gate)
        through_gate = routes.gate_steps(route, device).prepare_gate_backward(Gated(d_out, gate, coarse), gating)
        per_tile = q.new_empty(coarse.shape)
        of_means = Backward(per_tile, means[0], means[1], means[2], per_tile, coarse_lse)
        through_means = steps.prepare_backward(of_means, _coarse_settings(tiling, scale))
        d_means = per_tile, per_tile, per_tile
    attend = None
    if ungated.numel() == 0:  # The graph was exported for inference, so the forward has to run again.
        attend, ungated = steps.prepare_forward(Forward(q, k, v, Mask(chosen)), settings), q.new_empty(q.shape)
    differentiate = steps.prepare_backward(Backward(d_out, q, k, v, ungated, lse, Mask(chosen), d_means), settings)

    def run(each: plans.Arguments) -> tuple[Tensor, ...]:
        d_out, q, k, v, gate, chosen, lse, ungated, means, coarse, coarse_lse = each[:11]
        d_means = d_gate = None
        if through_gate and through_means:
            d_coarse, d_gate = through_gate(Gated(d_out, gate, coarse))
            q_mean, k_mean, v_mean = means.unbind()
            d_means = through_means(Backward(d_coarse, q_mean, k_mean, v_mean, coarse.to(q.dtype), coarse_lse))
        if attend:
            ungated = attend(Forward(q, k, v, Mask(chosen))).out
        gradients = differentiate(Backward(d_out, q, k, v, ungated, lse, Mask(chosen), d_means))
        return *gradients, nothing() if d_gate is None else d_gate

    return run


def _gradient_shapes(d_out: Tensor, *args: Any) -> tuple[Tensor, ...]:
    wants_gate = args[-1]
    return *(d_out.new_empty(d_out.shape) for _ in range(3)), d_out.new_empty(d_out.shape if wants_gate else 0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    q, k, v, gate, _, gate_number, grid, tile, prefix, _, _, scale, _, forced, precision = inputs
    if precision == "int8":
        raise arguments.int8_has_no_gradients("vsa")
    out, chosen, lse, ungated, means, *coarse = output
    is_gated = means.dim() > 1
    ctx.save_for_backward(q, k, v, gate, chosen, lse, ungated if is_gated else out, means, *coarse)
    ctx.settings = gate_number, grid, tile, prefix, scale, forced
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_out: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * 15
    wants_gate = ctx.needs_input_grad[3]
    dq, dk, dv, d_gate = vsa_backward(d_out, *ctx.saved_tensors, *ctx.settings, wants_gate)
    return dq, dk, dv, d_gate if wants_gate else None, *(None,) * 11


def _checked(q: Any, k: Any, v: Any, gate: Any, mask: Any, *options: Any) -> tuple[Any, ...]:
    grid, sparsity, topk, tile, prefix, scale, return_mask, precision = options
    layout = {"grid": grid, "tile": tile, "prefix": prefix}
    choice = {"sparsity": sparsity, "topk": topk, "mask": mask, "return_mask": return_mask}
    call = arguments.vsa(q, k, v, gate=gate, scale=scale, precision=precision, **layout, **choice)
    return *call, plans.trains(q, k, v, gate), precision


vsa = library.Operator(
    "vsa(Tensor q, Tensor k, Tensor v, Tensor? gate, Tensor? mask, float gate_number, SymInt[] grid, SymInt[] tile, "
    "SymInt[] prefix, float? sparsity, SymInt? topk, float scale, bool trains, str forced, "
    "str precision='full') -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _plan_forward,
    _shapes,
)
vsa_backward = library.Operator(
    "vsa_backward(Tensor d_out, Tensor q, Tensor k, Tensor v, Tensor? gate, Tensor chosen, Tensor lse, Tensor sparse, "
    "Tensor means, Tensor coarse, Tensor coarse_lse, float gate_number, SymInt[] grid, SymInt[] tile, SymInt[] prefix, "
    "float scale, str forced, bool wants_gate) -> (Tensor, Tensor, Tensor, Tensor)",
    _plan_backward,
    _gradient_shapes,
)
vsa.differentiate(_gradients, _save, vsa_backward)
call_vsa = vsa.function(_checked, after_forced=1)
