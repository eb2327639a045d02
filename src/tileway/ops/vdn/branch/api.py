"""The public functions of the linear branch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tileway.ops.vdn.branch import arguments, ops, text
from tileway.routing import forced


def linear_branch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Sequence[int],
    alpha: Tensor,
    beta: Tensor,
    gate: Tensor,
    norm_weight: Tensor,
    k_conv: Sequence[Tensor] | None = None,
    v_conv: Sequence[Tensor] | None = None,
    text_state: Tensor | None = None,
    chunk: int = 5,
    radius: int = 1,
    anchors: str = "both",
    rule: str = "vdn_solve",
    bridge: str = "alpha",
    eps: float = 1e-6,
) -> Tensor:
    """What each video token reads from the frames outside its window. Every tensor gets a gradient.

    Frames write into a delta-rule state, scanned from both ends of the video. A token reads the two states at the
    edges of its window, and the result passes an RMS norm and the gate.

    Args:
        q: The video's queries before any activation or RoPE: `[batch, seq, heads, dim]` with any strides.
        k: Keys, likewise.
        v: Values, likewise.
        grid: The video's `(frames, height, width)` in tokens.
        alpha: Each frame's decay of each key channel: fp32 `[batch, frames, heads, dim]`, in [0, 1].
        beta: How strongly each token writes: `[batch, seq, heads]`. It must keep `I + Σ β k kᵀ` positive definite, as
            any that is not negative does.
        gate: The factor on the result, of q's shape.
        norm_weight: The RMS norm's weight, `[dim]`.
        k_conv: Depthwise taps before k's activation: the pair `[heads · dim, 5, 5]` and `[heads · dim, 5]`.
        v_conv: The same for v.
        text_state: Where both scans start, `[batch, heads, dim, dim]`; zeros by default.
        chunk: Frames in a chunk, or 0 for a window that slides frame by frame.
        radius: Chunks on each side of a frame's own that lie in its window.
        anchors: As for `window_attention`. With "both", the first and last frames write nothing and give zeros.
        rule: "vdn_solve", "vdn_scaled" or "sana_scaled".
        bridge: "alpha" decays a state from the window's edge to the frame that reads it; "none" does not.
        eps: Added to the RMS norm's mean square.
    """
    inputs, settings = arguments.linear_branch(
        q, k, v, grid=grid, alpha=alpha, beta=beta, gate=gate, norm_weight=norm_weight, k_conv=k_conv, v_conv=v_conv,
        text_state=text_state, chunk=chunk, radius=radius, anchors=anchors, rule=rule, bridge=bridge, eps=eps,
    )  # fmt: skip
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    out: Tensor = ops.linear_branch(*inputs, *settings, trains, forced())[0]
    return out


def text_state(k: Tensor, v: Tensor, beta: Tensor, *, rule: str = "vdn_solve") -> Tensor:
    """Half of what a prompt writes into an empty state: fp32 `[batch, heads, dim, dim]`, for `linear_branch`.

    Args:
        k: The prompt's keys before any activation: `[batch, seq, heads, dim]` with any strides.
        v: Its values, likewise.
        beta: How strongly each token writes: `[batch, seq, heads]`, not negative.
        rule: As for `linear_branch`, with the whole prompt as one frame.
    """
    state: Tensor = text.text_state(*arguments.text_state(k, v, beta, rule=rule), forced())
    return state
