"""The oracle: the linear branch in ordinary PyTorch under autograd. It shares no code with the routes.

In float64 it is the truth. In a 16-bit type the features have that type, and all from the frames' sums on is fp32.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import conv2d, normalize, pad, silu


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
    first = int(anchors == "both")
    kept, wide = range(first, grid[0] - first), torch.promote_types(q.dtype, torch.float32)
    if not kept:
        return gate * 0
    q, k, v, beta, gate = (torch.unflatten(x, 1, (grid[0], -1))[:, first : kept.stop] for x in (q, k, v, beta, gate))
    alpha = alpha[:, first : kept.stop].to(wide)

    q, k, v = _unit(silu(q)), _unit(silu(_convolved(k, k_conv, grid))), silu(_convolved(v, v_conv, grid))
    carry, writes = _delta_rule(k, v, beta, rule)
    frames = list(zip((alpha[..., None] * carry).unbind(1), writes.unbind(1), strict=True))
    start = torch.zeros_like(writes[:, 0]) if text_state is None else text_state.to(wide)
    prefix, suffix = _scan(start, frames), _scan(start, frames[::-1])[::-1]

    states, decay = [], alpha.clamp_min(1e-12) if bridge == "alpha" else torch.ones_like(alpha)
    for t, original in enumerate(kept):
        lo, hi = (edge - first for edge in _window(original, chunk, radius))
        left, right = prefix[lo - 1] if lo > 0 else start, suffix[hi + 1] if hi < len(kept) - 1 else start
        to_left, to_right = decay[:, max(lo, 0) : t + 1].prod(1), decay[:, t : hi + 1].prod(1)
        states.append(left * to_left[:, :, None] + right * to_right[:, :, None])
    r = torch.einsum("bfhvk,bfshk->bfshv", torch.stack(states, 1), q.to(wide))
    out = r * torch.rsqrt(r.square().mean(-1, keepdim=True) + eps) * norm_weight * gate
    return pad(out.to(q.dtype), (0, 0, 0, 0, 0, 0, first, first)).flatten(1, 2)


def text_state(k: Tensor, v: Tensor, beta: Tensor, *, rule: str = "vdn_solve") -> Tensor:
    _, writes = _delta_rule(_unit(silu(k))[:, None], silu(v)[:, None], beta[:, None], rule)
    return writes[:, 0] / 2


def _unit(x: Tensor) -> Tensor:
    return normalize(x, dim=-1, eps=1e-6)


def _convolved(x: Tensor, conv: Sequence[Tensor] | None, grid: Sequence[int]) -> Tensor:
    """`x` is `[B, F, S, H, d]`."""
    if conv is None:
        return x
    spatial, temporal = (weight.to(x.dtype)[:, None] for weight in conv)
    channels = len(spatial)
    images = conv2d(x.reshape(-1, *grid[1:], channels).movedim(3, 1), spatial, padding=2, groups=channels)
    rows = images.movedim(1, 3).reshape(*x.shape[:3], channels).movedim(3, 1)  # Each frame is one row of an image.
    return conv2d(rows, temporal[..., None], padding=(2, 0), groups=channels).movedim(1, 3).reshape(x.shape)


def _delta_rule(k: Tensor, v: Tensor, beta: Tensor, rule: str) -> tuple[Tensor, Tensor]:
    """Each frame's T without its α, and its J."""
    k, v, beta = (x.to(torch.promote_types(k.dtype, torch.float32)) for x in (k, v, beta))
    a, b = (torch.einsum("bfshi,bfshj->bfhij", beta[..., None] * x, k) for x in (k, v))
    if rule != "vdn_solve":
        a, b = a / k.shape[2], b / k.shape[2] ** 0.5
    identity = torch.eye(k.shape[-1], dtype=k.dtype, device=k.device)
    if rule == "sana_scaled":
        return identity - a, b
    inverse = torch.linalg.inv(identity + a)
    return inverse, b @ inverse


def _scan(state: Tensor, frames: Sequence[tuple[Tensor, Tensor]]) -> list[Tensor]:
    states = []
    for transition, write in frames:
        state = state @ transition + write
        states.append(state)
    return states


def _window(t: int, chunk: int, radius: int) -> tuple[int, int]:
    if chunk == 0:
        return t - radius, t + radius
    return (t // chunk - radius) * chunk, (t // chunk + radius + 1) * chunk - 1
