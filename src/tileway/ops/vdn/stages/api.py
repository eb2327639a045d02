"""The public functions of the linear branch's stages. None has a batch axis, and all are inference only.

F frames of S tokens make N = F·S, and H heads of size d make C = H·d. Inputs may have any strides, and results are
contiguous. Arithmetic is fp32, rounded once. `unit(y)` is `y / sqrt(max(Σ y², 1e-12))` over d.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tileway.ops.vdn.stages import ops


def temporal_conv_act(
    x: Tensor, weight: Tensor, heads: int, head_dim: int, l2norm: bool, frame_major: bool = False
) -> Tensor:
    """`silu(Σⱼ weight[c, j] · x[f + j − 2])`, with zeros beyond the first and last frame, as `[N, H, d]`.

    Args:
        x: `[F, S, C]`.
        weight: `[C, 5]`, of any floating-point type.
        heads: H.
        head_dim: d.
        l2norm: Scale each head of the result to unit length.
        frame_major: Return the same bits as `[F, H, S, d]`.
    """
    result: Tensor = ops.call_temporal_conv_act(x, weight, heads, head_dim, l2norm, frame_major)
    return result


def silu_l2norm(tokens: Tensor, l2norm: bool, per_frame: int | None = None) -> Tensor:
    """`silu(tokens)`.

    Args:
        tokens: `[N, H, d]`.
        l2norm: Scale each head of the result to unit length.
        per_frame: S, which must divide N. With it, the same bits are returned as `[F, H, S, d]`.
    """
    result: Tensor = ops.call_silu_l2norm(tokens, l2norm, per_frame)
    return result


def frame_stats_prep(
    key: Tensor, value: Tensor, beta: Tensor, frames: int, per_frame: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The operands of each frame's `Σ β k kᵀ` and `Σ β v kᵀ`, with the same bits on every route.

    Args:
        key: `[N, H, d]`.
        value: Of key's shape and dtype.
        beta: `[N, H]`, of any floating-point type.
        frames: F.
        per_frame: S.

    Returns:
        k, k in fp32, fp32 k·β, and v·β in v's dtype. Each is `[F, H, S, d]`. From fp64 keys, all four are fp64.
    """
    results: tuple[Tensor, Tensor, Tensor, Tensor] = ops.call_frame_stats_prep(key, value, beta, frames, per_frame)
    return results


def linear_epilogue(readout: Tensor, weight: Tensor, gate: Tensor, eps: float) -> Tensor:
    """`readout · rsqrt(mean readout² + eps) · weight · gate`, with the mean over d, as `[N, C]`.

    Args:
        readout: `[F, H, S, d]`.
        weight: `[d]`, of any floating-point type.
        gate: `[N, H, d]`, of readout's dtype.
        eps: At least 0.
    """
    result: Tensor = ops.call_linear_epilogue(readout, weight, gate, eps)
    return result


def gather_linear_state(
    prefix: Tensor,
    suffix: Tensor,
    alpha: Tensor,
    bounds: Sequence[tuple[int, int]],
    *,
    bridge: str = "alpha",
    text_state: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """For each frame t, the states on both sides of its window, decayed to t and summed, as `[F, H, d, d]`.

    That is `prefix[lo − 1] · diag(∏ α[lo … t]) + suffix[hi + 1] · diag(∏ α[t … hi])`. No other state is read.

    Args:
        prefix: `[F, H, d, d]`: the state after each frame, scanning forwards.
        suffix: The same, scanning backwards, of prefix's dtype.
        alpha: `[F, H, d]`: each frame's decay of a state's columns. Values below 1e-12 count as 1e-12.
        bounds: A list of each frame's inclusive `(lo, hi)`, as `window_bounds` gives. A window must hold its own
            frame, and may reach beyond the video.
        bridge: "alpha", or "none" to leave the products out.
        text_state: `[H, d, d]`: the state beyond either end of the video. Zero by default.
        out_dtype: The result's; prefix's by default.
    """
    result: Tensor = ops.call_gather_linear_state(prefix, suffix, alpha, text_state, bounds, bridge, out_dtype)
    return result
