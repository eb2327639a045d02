"""Checks each public function's arguments, and returns them as its torch operator takes them."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from tileway.ops import library, validate
from tileway.ops.vdn.bounds import ANCHORS, BRIDGES, checked_window
from tileway.ops.vdn.branch.interface import RULES


class Inputs(NamedTuple):
    """The tensors of `linear_branch`, or their gradients."""

    q: Tensor
    k: Tensor
    v: Tensor
    alpha: Tensor
    beta: Tensor
    gate: Tensor
    norm_weight: Tensor
    k_spatial: Tensor | None
    k_temporal: Tensor | None
    v_spatial: Tensor | None
    v_temporal: Tensor | None
    text_state: Tensor | None


class Settings(NamedTuple):
    frames: int
    height: int
    width: int
    chunk: int  # at least 1
    radius: int
    dropped: int  # anchor frames at each end: 0 or 1
    rule: str
    is_bridged: bool
    eps: float


def linear_branch(
    q: Any,
    k: Any,
    v: Any,
    *,
    grid: Any,
    alpha: Any,
    beta: Any,
    gate: Any,
    norm_weight: Any,
    k_conv: Any = None,
    v_conv: Any = None,
    text_state: Any = None,
    chunk: Any = 5,
    radius: Any = 1,
    anchors: Any = "both",
    rule: Any = "vdn_solve",
    bridge: Any = "alpha",
    eps: Any = 1e-6,
) -> tuple[Inputs, Settings]:
    q, k, v = validate.qkv(q, k, v)
    validate.shape("k", k, q.shape, "q's shape")
    batch, tokens, heads, dim = q.shape
    frames, height, width = validate.integers("grid", grid, least=1, length=3)
    if tokens != frames * height * width:
        raise ValueError(
            f"q must hold {frames * height * width} tokens for grid {(frames, height, width)}, "
            f"got shape {tuple(q.shape)} as [batch, seq, heads, dim]"
        )
    exact = validate.exact(q.dtype)  # A product of a hundred decays would compound the error of a 16-bit alpha.
    if text_state is not None:
        validate.shaped(
            "text_state", text_state, validate.FLOATS, q, (batch, heads, dim, dim), "batch, heads, dim, dim"
        )
    inputs = Inputs(
        q,
        k,
        v,
        validate.shaped("alpha", alpha, exact, q, (batch, frames, heads, dim), "batch, frames, heads, dim"),
        _beta(beta, q),
        validate.shaped("gate", validate.autocast(gate), (q.dtype,), q, q.shape, "q's shape"),
        validate.shaped("norm_weight", norm_weight, validate.FLOATS, q, (dim,), "the head size"),
        *_conv("k_conv", k_conv, q),
        *_conv("v_conv", v_conv, q),
        text_state,
    )
    chunk, radius, _ = checked_window(chunk, radius).within(frames)
    dropped = int(validate.choice("anchors", anchors, ANCHORS) == "both")
    rule, is_bridged = validate.choice("rule", rule, RULES), validate.choice("bridge", bridge, BRIDGES) == "alpha"
    eps = validate.number("eps", eps, least=0)
    return inputs, Settings(frames, height, width, chunk, radius, dropped, rule, is_bridged, eps)


def text_state(k: Any, v: Any, beta: Any, *, rule: Any = "vdn_solve") -> tuple[Tensor, Tensor, Tensor, str]:
    k = validate.activation("k", validate.autocast(k))
    v = validate.shaped("v", validate.autocast(v), (k.dtype,), k, k.shape, "k's shape")
    return k, v, _beta(beta, k), validate.choice("rule", rule, RULES)


@library.without_autocast
def operator(x: Inputs, settings: Settings) -> None:
    """An exported or traced graph calls the operator with whatever it is given, and a kernel trusts the shapes."""
    k_conv = None if x.k_spatial is None else (x.k_spatial, x.k_temporal)
    v_conv = None if x.v_spatial is None else (x.v_spatial, x.v_temporal)
    linear_branch(
        x.q,
        x.k,
        x.v,
        grid=settings[:3],
        alpha=x.alpha,
        beta=x.beta,
        gate=x.gate,
        norm_weight=x.norm_weight,
        k_conv=k_conv,
        v_conv=v_conv,
        text_state=x.text_state,
    )


text_operator = library.without_autocast(text_state)  # likewise


def _beta(beta: Any, like: Tensor) -> Tensor:
    return validate.shaped("beta", beta, validate.FLOATS, like, like.shape[:3], "batch, seq, heads")


def pair(name: str, conv: Any) -> tuple[Any, Any]:
    """A convolution's spatial and temporal taps, not yet checked."""
    if conv is None:
        return None, None
    if not isinstance(conv, (tuple, list)):
        raise TypeError(f"{name} must be a pair of tensors (spatial, temporal), got {type(conv).__name__}")
    if len(conv) != 2:
        raise ValueError(f"{name} must be a pair of tensors (spatial, temporal), got {len(conv)} entries")
    return conv[0], conv[1]


def _conv(name: str, conv: Any, q: Tensor) -> tuple[Tensor | None, Tensor | None]:
    if conv is None:
        return None, None
    (spatial, temporal), channels, floats = pair(name, conv), q.shape[2] * q.shape[3], validate.FLOATS
    return (
        validate.shaped(f"{name}[0]", spatial, floats, q, (channels, 5, 5), "heads · dim, and the spatial taps"),
        validate.shaped(f"{name}[1]", temporal, floats, q, (channels, 5), "heads · dim, and the temporal taps"),
    )
