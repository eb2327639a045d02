"""Checks each public function's arguments, and returns them as its torch operator takes them."""

from __future__ import annotations

from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileway.ops import validate
from tileway.ops.vdn.bounds import BRIDGES

TAPS = 5


class Gather(NamedTuple):
    """A call of `gather_linear_state`."""

    prefix: Tensor
    suffix: Tensor
    alpha: Tensor
    text_state: Tensor | None
    ends: list[int]  # each frame's lo and hi in turn, clamped to the video
    is_bridged: bool
    out_dtype: torch.dtype


def temporal_conv_act(
    x: Any, weight: Any, heads: Any, head_dim: Any, l2norm: Any, frame_major: Any = False
) -> tuple[Tensor, Tensor, int, int, bool, bool]:
    validate.with_axes("x", validate.tensor("x", x, validate.FLOATS), "frames", "per_frame", "channels")
    heads, head_dim = validate.integer("heads", heads, least=0), validate.integer("head_dim", head_dim, least=1)
    validate.shape("x", x, (*x.shape[:2], heads * head_dim), "heads * head_dim channels")
    validate.shaped("weight", weight, validate.FLOATS, x, (x.shape[2], TAPS), "x's channels and the taps")
    validate.no_gradients("temporal_conv_act", x=x, weight=weight)
    return x, weight, heads, head_dim, validate.flag("l2norm", l2norm), validate.flag("frame_major", frame_major)


def silu_l2norm(tokens: Any, l2norm: Any, per_frame: Any = None) -> tuple[Tensor, bool, int | None]:
    _rows("tokens", tokens, "tokens", "heads")
    if per_frame is not None:
        per_frame = validate.integer("per_frame", per_frame, least=1)
        if tokens.shape[0] % per_frame != 0:
            raise ValueError(f"per_frame must divide the {tokens.shape[0]} tokens, got {per_frame}")
    validate.no_gradients("silu_l2norm", tokens=tokens)
    return tokens, validate.flag("l2norm", l2norm), per_frame


def frame_stats_prep(
    key: Any, value: Any, beta: Any, frames: Any, per_frame: Any
) -> tuple[Tensor, Tensor, Tensor, int, int]:
    _rows("key", key, "tokens", "heads")
    frames, per_frame = validate.integer("frames", frames, least=0), validate.integer("per_frame", per_frame, least=0)
    validate.shape("key", key, (frames * per_frame, *key.shape[1:]), "frames * per_frame tokens")
    validate.shaped("value", value, (key.dtype,), key, key.shape, "key's shape")
    validate.shaped("beta", beta, validate.FLOATS, key, key.shape[:2], "key's tokens and heads")
    validate.no_gradients("frame_stats_prep", key=key, value=value, beta=beta)
    return key, value, beta, frames, per_frame


def linear_epilogue(readout: Any, weight: Any, gate: Any, eps: Any) -> tuple[Tensor, Tensor, Tensor, float]:
    frames, heads, per_frame, dim = _rows("readout", readout, "frames", "heads", "per_frame").shape
    validate.shaped("weight", weight, validate.FLOATS, readout, (dim,), "readout's dim")
    shape = frames * per_frame, heads, dim
    validate.shaped("gate", gate, (readout.dtype,), readout, shape, "readout's tokens, heads and dim")
    eps = validate.number("eps", eps, least=0)
    validate.no_gradients("linear_epilogue", readout=readout, weight=weight, gate=gate)
    return readout, weight, gate, eps


def gather_linear_state(
    prefix: Any,
    suffix: Any,
    alpha: Any,
    bounds: Any,
    bridge: Any = "alpha",
    text_state: Any = None,
    out_dtype: Any = None,
) -> Gather:
    _states(prefix, suffix, alpha, text_state)
    if out_dtype is not None and not (isinstance(out_dtype, torch.dtype) and out_dtype in validate.FLOATS):
        raise TypeError(f"out_dtype must be {' or '.join([str(each) for each in validate.FLOATS])}, got {out_dtype!r}")
    ends, is_bridged = _ends(bounds, prefix.shape[0]), validate.choice("bridge", bridge, BRIDGES) == "alpha"
    validate.no_gradients("gather_linear_state", prefix=prefix, suffix=suffix, alpha=alpha, text_state=text_state)
    return Gather(prefix, suffix, alpha, text_state, ends, is_bridged, prefix.dtype if out_dtype is None else out_dtype)


def gather_operator(gather: Gather) -> None:
    """An exported or traced graph calls the operator with whatever it is given, and a kernel trusts the shapes."""
    _states(*gather[:4])
    validate.shape("prefix", gather.prefix, (len(gather.ends) // 2, *gather.prefix.shape[1:]), "a frame for each bound")


def _states(prefix: Any, suffix: Any, alpha: Any, text_state: Any) -> None:
    frames, heads, _, dim = _rows("prefix", prefix, "frames", "heads", "dim").shape
    validate.shape("prefix", prefix, (frames, heads, dim, dim), "square states")
    validate.shaped("suffix", suffix, (prefix.dtype,), prefix, prefix.shape, "prefix's shape")
    validate.shaped("alpha", alpha, validate.FLOATS, prefix, (frames, heads, dim), "prefix's frames, heads and dim")
    if text_state is not None:
        validate.shaped("text_state", text_state, validate.FLOATS, prefix, (heads, dim, dim), "one frame of prefix")


def _rows(name: str, value: Any, *axes: str) -> Tensor:
    """A floating-point tensor with these axes and then a head's channels."""
    x = validate.with_axes(name, validate.tensor(name, value, validate.FLOATS), *axes, "dim")
    if x.shape[-1] == 0:
        raise ValueError(f"{name} must have dim > 0, got shape {tuple(x.shape)}")
    return x


def _ends(bounds: Any, frames: int) -> list[int]:
    if not isinstance(bounds, (list, tuple)):
        raise TypeError(f"bounds must be a list of (lo, hi) pairs, got {type(bounds).__name__}")
    if len(bounds) != frames:
        raise ValueError(f"bounds must hold a pair for each of prefix's {frames} frames, got {len(bounds)}")
    ends, last = [], len(bounds) - 1
    for frame, pair in enumerate(bounds):
        if not isinstance(pair, (list, tuple)):
            raise TypeError(f"bounds[{frame}] must be a (lo, hi) pair, got {pair!r}")
        if len(pair) != 2:
            raise ValueError(f"bounds[{frame}] must hold 2 integers, got {pair!r}")
        lo, hi = pair
        if type(lo) is not int or type(hi) is not int:
            if any(isinstance(end, bool) or not isinstance(end, (torch.SymInt, Integral)) for end in pair):
                raise TypeError(f"bounds[{frame}] must hold integers, got {pair!r}")
            lo, hi = int(lo), int(hi)
        if not lo <= frame <= hi:
            raise ValueError(f"bounds[{frame}] must have lo <= {frame} <= hi, got {(lo, hi)}")
        ends += [max(lo, 0), min(hi, last)]
    return ends
