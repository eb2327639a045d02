"""What the linear branch is timed against."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import conv2d

from tileway.ops.vdn.bounds import window_bounds
from tileway.ops.vdn.stages import api as stages

STAGED_CHAIN = "staged chain"


def staged_chain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grid: Sequence[int],
    alpha: Tensor,
    beta: Tensor,
    gate: Tensor,
    norm_weight: Tensor,
    k_conv: Sequence[Tensor],
    v_conv: Sequence[Tensor],
    text_state: Tensor,
    chunk: int = 5,
    radius: int = 1,
) -> Tensor:
    """`linear_branch` of one sample from the public stages and PyTorch, with the default anchors and rule."""
    out, frames, per_frame = q.new_empty(q.shape), grid[0] - 2, grid[1] * grid[2]
    q, k, v, beta, gate = (x[0, per_frame:-per_frame] for x in (q, k, v, beta, gate))
    alpha, start = alpha[0, 1:-1], text_state[0]

    k, v = _features(k, k_conv, grid, l2norm=True), _features(v, v_conv, grid, l2norm=False)
    k, wide_k, weighted_k, weighted_v = stages.frame_stats_prep(k, v, beta, frames, per_frame)
    with _tf32():
        a = weighted_k.mT @ wide_k
    identity = torch.eye(a.shape[-1], device=a.device)
    factor = torch.linalg.cholesky_ex((a + a.mT) / 2 + identity).L
    inverse_factor = torch.linalg.solve_triangular(factor, identity, upper=False)
    inverse = inverse_factor.mT @ inverse_factor
    transitions, writes = alpha[..., None] * inverse, (weighted_v.mT @ k).float() @ inverse

    prefix, suffix = _scans(start, writes, transitions)
    bounds = _inner_bounds(grid[0], chunk, radius)
    gathered = stages.gather_linear_state(prefix, suffix, alpha, bounds, text_state=start, out_dtype=q.dtype)
    readout = stages.silu_l2norm(q, True, per_frame) @ gathered.mT

    out[0, :per_frame] = out[0, -per_frame:] = 0
    out[0, per_frame:-per_frame] = stages.linear_epilogue(readout, norm_weight, gate, 1e-6).view(gate.shape)
    return out


def _features(x: Tensor, conv: Sequence[Tensor], grid: Sequence[int], *, l2norm: bool) -> Tensor:
    (spatial, temporal), (_, heads, dim) = conv, x.shape
    channels_last = x.reshape(-1, *grid[1:], heads * dim).permute(0, 3, 1, 2)
    images = conv2d(channels_last, spatial[:, None], padding=2, groups=heads * dim)
    return stages.temporal_conv_act(images.permute(0, 2, 3, 1).flatten(1, 2), temporal, heads, dim, l2norm)


def _scans(start: Tensor, writes: Tensor, transitions: Tensor) -> tuple[Tensor, Tensor]:
    """In place, on `writes` and on a copy of it: with `out=`, each step would first launch a copy of its own."""
    prefix, suffix, steps = writes.clone(), writes, transitions.unbind()
    for states, direction in ((prefix, 1), (suffix, -1)):
        state = start
        for write, transition in zip(states.unbind()[::direction], steps[::direction], strict=True):
            state = write.baddbmm_(state, transition)
    return prefix, suffix


@cache  # A model would make these once.
def _inner_bounds(frames: int, chunk: int, radius: int) -> list[tuple[int, int]]:
    return [(lo - 1, hi - 1) for lo, hi in window_bounds(frames, chunk, radius)[1:-1]]


@contextmanager
def _tf32() -> Iterator[None]:
    """For the product that is inverted, and no other, as in SGLang."""
    matmul = torch.backends.cuda.matmul
    before, matmul.allow_tf32 = matmul.allow_tf32, True
    try:
        yield
    finally:
        matmul.allow_tf32 = before
