"""The oracle, which shares no code with the routes. In float64 it is the truth, and in 16 bits the yardstick."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


def temporal_conv_act(
    x: Tensor, weight: Tensor, heads: int, head_dim: int, l2norm: bool, frame_major: bool = False
) -> Tensor:
    windows = F.pad(x, (0, 0, 0, 0, 2, 2)).unfold(0, 5, 1)
    tokens = (windows * weight.to(x.dtype)).sum(-1).reshape(-1, heads, head_dim)
    return silu_l2norm(tokens, l2norm, x.shape[1] if frame_major else None)


def silu_l2norm(tokens: Tensor, l2norm: bool, per_frame: int | None = None) -> Tensor:
    y = F.normalize(F.silu(tokens), dim=-1, eps=1e-6) if l2norm else F.silu(tokens)
    return y if per_frame is None else _by_frame(y, -1, per_frame)


def frame_stats_prep(key: Tensor, value: Tensor, beta: Tensor, frames: int, per_frame: int) -> tuple[Tensor, ...]:
    wide = key if key.dtype == torch.float64 else key.float()
    results = key, wide, wide * beta[..., None], (value * beta[..., None].to(wide.dtype)).to(value.dtype)
    return tuple(_by_frame(x, frames, per_frame) for x in results)


def linear_epilogue(readout: Tensor, weight: Tensor, gate: Tensor, eps: float) -> Tensor:
    normed = F.rms_norm(readout, weight.shape, weight.to(readout.dtype), eps)
    return (normed.transpose(1, 2).reshape(gate.shape) * gate).flatten(1)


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
    """Each state walks from its side of the window to the frame, and decays at every step."""
    start = torch.zeros_like(prefix[:1]) if text_state is None else text_state[None].to(prefix.dtype)
    befores, afters, last = torch.cat([start, prefix]), torch.cat([suffix, start]), len(prefix) - 1
    decays = alpha.to(prefix.dtype).clamp(min=1e-12) if bridge == "alpha" else torch.ones_like(prefix[:, :, 0])
    states = []
    for t, (lo, hi) in enumerate(bounds):
        before, after = befores[max(lo, 0)], afters[min(hi, last) + 1]
        for frame in range(max(lo, 0), t + 1):
            before = before * decays[frame, :, None]
        for frame in range(min(hi, last), t - 1, -1):
            after = after * decays[frame, :, None]
        states.append(before + after)
    return torch.stack(states).to(out_dtype or prefix.dtype)


def _by_frame(x: Tensor, frames: int, per_frame: int) -> Tensor:
    return x.reshape(frames, per_frame, *x.shape[1:]).permute(0, 2, 1, 3).contiguous()
