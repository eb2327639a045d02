"""The `tileway::linear_branch` operator and its backward, written once over the steps that every route provides."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from tileway.ops import library, plans
from tileway.ops.operands import wide
from tileway.ops.vdn.branch import arguments, routes
from tileway.ops.vdn.branch.arguments import Inputs, Settings
from tileway.ops.vdn.branch.interface import Steps, Transitions
from tileway.ops.vdn.branch.video import Video

INPUTS, SETTINGS = len(Inputs._fields), len(Settings._fields)


class Written(NamedTuple):
    """What the backward needs on any route, without the anchor frames. All are empty unless the call trains."""

    k: Tensor  # the features
    v: Tensor
    carry: Tensor
    write: Tensor


def _parsed(args: Sequence[Any]) -> tuple[Video, Sequence[Any]]:
    """The arguments that both operators start with, and the rest."""
    return Video(Inputs(*args[:INPUTS]), Settings(*args[INPUTS : INPUTS + SETTINGS])), args[INPUTS + SETTINGS :]


def _write(steps: Steps, video: Video) -> Written:
    x, (k_conv, v_conv) = video.inputs, video.convs
    k = steps.features(video.inner(x.k), k_conv, video.grid, True)
    v = steps.features(video.inner(x.v), v_conv, video.grid, False)
    return Written(k, v, *steps.transitions(k, v, video.inner(x.beta), video.grid[0], video.settings.rule))


def _unsaved(q: Tensor) -> Written:
    return Written(*(q.new_empty(0) for _ in Written._fields))


def _plan_forward(*args: Any) -> plans.Plan:
    video, (_, forced) = _parsed(args)
    arguments.operator(*video)
    return partial(_forward, routes.steps(routes.LINEAR_BRANCH, video.inputs.k, forced))


def _forward(steps: Steps, args: plans.Arguments) -> tuple[Tensor, ...]:
    video, (trains, _) = _parsed(args)
    if video.is_empty:
        return tuple(x.zero_() for x in _shapes(*args))
    written = _write(steps, video)
    memory = video.memory(Transitions(written.carry, written.write))
    if not trains:
        written = _unsaved(video.inputs.q)  # frees the features before the output is allocated
    out = video.blank(video.inputs.q)
    steps.recall(video.readers, memory, video.inner(out))
    return out, *written


def _shapes(*args: Any) -> tuple[Tensor, ...]:
    video, (trains, _) = _parsed(args)
    q, (frames, height, width) = video.inputs.q, video.grid
    if not trains:
        return q.new_empty(q.shape), *_unsaved(q)
    batch, _, heads, dim = q.shape
    features = (q.new_empty(batch, frames * height * width, heads, dim) for _ in range(2))
    transitions = (q.new_empty(batch, frames, heads, dim, dim, dtype=wide(q.dtype)) for _ in range(2))
    return q.new_empty(q.shape), *features, *transitions


def _plan_backward(*args: Any) -> plans.Plan:
    video, _ = _parsed(args)
    if video.is_empty:
        return lambda each: tuple(x.zero_() for x in _gradient_shapes(*each))
    return partial(_backward, routes.steps(routes.LINEAR_BRANCH, video.inputs.k, args[-1]))


def _backward(steps: Steps, args: plans.Arguments) -> tuple[Tensor, ...]:
    video, (d_out, *saved, _) = _parsed(args)
    x, inner, blank = video.inputs, video.inner, video.blank
    written = Written(*saved)
    if written.k.numel() == 0:  # the graph was exported for inference
        written = _write(steps, video)
    transitions = Transitions(written.carry, written.write)

    dq, d_gate, d_alpha, d_beta = map(blank, (x.q, x.gate, x.alpha, x.beta))
    d, d_inner_alpha, d_start, d_weight = steps.recall_backward(
        inner(d_out), video.readers, video.memory(transitions), inner(dq), inner(d_gate)
    )
    inner(d_alpha).copy_(d_inner_alpha)
    dk_features, dv_features = steps.transitions_backward(
        d, transitions, written.k, written.v, inner(x.beta), video.settings.rule, inner(d_beta)
    )
    del d, written, transitions  # each of these frees room for the next wide tensor
    dk, (k_conv, v_conv) = blank(x.k), video.convs
    dk_conv = steps.features_backward(dk_features, inner(x.k), k_conv, video.grid, True, inner(dk)) or (None, None)
    del dk_features
    dv = blank(x.v)
    dv_conv = steps.features_backward(dv_features, inner(x.v), v_conv, video.grid, False, inner(dv)) or (None, None)

    gradients = dq, dk, dv, d_alpha, d_beta, d_gate, d_weight, *dk_conv, *dv_conv, d_start
    return tuple(
        x.q.new_empty(0) if gradient is None or like is None else gradient.to(like.dtype).contiguous()
        for gradient, like in zip(gradients, x, strict=True)
    )


def _gradient_shapes(*args: Any) -> tuple[Tensor, ...]:
    return tuple(args[0].new_empty(0) if x is None else x.new_empty(x.shape) for x in args[:INPUTS])


def _save(ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
    video, (_, ctx.forced) = _parsed(inputs)
    ctx.save_for_backward(*video.inputs, *output[1:])
    ctx.settings = video.settings
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, d_out: Tensor | None, *_: object) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * len(ctx.needs_input_grad)
    saved = ctx.saved_tensors
    gradients = linear_branch_backward(*saved[:INPUTS], *ctx.settings, d_out, *saved[INPUTS:], ctx.forced)
    return tuple(gradients[index] if is_wanted else None for index, is_wanted in enumerate(ctx.needs_input_grad))


def _checked(*values: Any) -> tuple[Any, ...]:
    """Takes the fields of `Inputs`, whether each convolution was given, and the public function's options."""
    x, (has_k_conv, has_v_conv, grid, chunk, radius, anchors, rule, bridge, eps) = (
        Inputs(*values[:INPUTS]),
        values[INPUTS:],
    )
    inputs, settings = arguments.linear_branch(
        x.q,
        x.k,
        x.v,
        grid=grid,
        alpha=x.alpha,
        beta=x.beta,
        gate=x.gate,
        norm_weight=x.norm_weight,
        k_conv=(x.k_spatial, x.k_temporal) if has_k_conv else None,
        v_conv=(x.v_spatial, x.v_temporal) if has_v_conv else None,
        text_state=x.text_state,
        chunk=chunk,
        radius=radius,
        anchors=anchors,
        rule=rule,
        bridge=bridge,
        eps=eps,
    )
    return *inputs, *settings, plans.trains(*inputs)


_VIDEO = (
    "Tensor q, Tensor k, Tensor v, Tensor alpha, Tensor beta, Tensor gate, Tensor norm_weight, Tensor? k_spatial, "
    "Tensor? k_temporal, Tensor? v_spatial, Tensor? v_temporal, Tensor? text_state, SymInt frames, SymInt height, "
    "SymInt width, SymInt chunk, SymInt radius, int dropped, str rule, bool is_bridged, float eps"
)
linear_branch = library.Operator(
    f"linear_branch({_VIDEO}, bool trains, str forced) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _plan_forward,
    _shapes,
)
linear_branch_backward = library.Operator(
    f"linear_branch_backward({_VIDEO}, Tensor d_out, Tensor k_features, Tensor v_features, Tensor carry, Tensor write, "
    f"str forced) -> ({', '.join(['Tensor'] * INPUTS)})",
    _plan_backward,
    _gradient_shapes,
)
linear_branch.differentiate(_gradients, _save, linear_branch_backward)
call_branch = linear_branch.function(_checked)
