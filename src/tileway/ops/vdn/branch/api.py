"""The public functions of the linear branch."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from tileway.ops.validate import under_autocast
from tileway.ops.vdn.branch import arguments, ops, text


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
    q, k, v, gate = under_autocast(q, k, v, gate)
    taps = *arguments.pair("k_conv", k_conv), *arguments.pair("v_conv", v_conv)
    options = k_conv is not None, v_conv is not None, grid, chunk, radius, anchors, rule, bridge, eps
    out: Tensor = ops.call_branch(q, k, v, alpha, beta, gate, norm_weight, *taps, text_state, *options)[0]
    return out


def text_state(k: Tensor, v: Tensor, beta: Tensor, *, rule: str = "vdn_solve") -> Tensor:
    """Half of what a prompt writes into an empty state: fp32 `[batch, heads, dim, dim]`, for `linear_branch`.

    Args:
        k: The prompt's keys before any activation: `[batch, seq, heads, dim]` with any strides.
        v: Its values, likewise.
        beta: How strongly each token writes: `[batch, seq, heads]`, not negative.
        rule: As for `linear_branch`, with the whole prompt as one frame.
    """
    state: Tensor = text.call_text_state(*under_autocast(k, v), beta, rule)
    return state
