"""The definition of the linear branch, in PyTorch. Each step is followed by its backward, since autograd is off here.

Inside a step, tokens are `[B, F, H, S, d]` and at least fp32. A backward passes straight through every rounding.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from tileway.ops.library import without_autocast
from tileway.ops.vdn.branch.interface import Conv, Memory, Readers, RecallGradients, Transitions
from tileway.ops.vdn.heads import FLOOR, activated, widened


def features(x: Tensor, conv: Conv | None, grid: tuple[int, int, int], l2norm: bool) -> Tensor:
    y = widened(x) if conv is None else _convolved(x, conv, grid)[1].reshape(x.shape)
    return activated(y, l2norm).to(x.dtype).contiguous()


def features_backward(
    d_features: Tensor, x: Tensor, conv: Conv | None, grid: tuple[int, int, int], l2norm: bool, dx: Tensor
) -> Conv | None:
    if conv is None:
        dx.copy_(_activated_backward(widened(d_features), widened(x), l2norm))
        return None
    middle, y = _convolved(x, conv, grid)
    dy = _activated_backward(widened(d_features), y.reshape(x.shape), l2norm).reshape(y.shape)
    d_middle, d_temporal = _correlated_backward(dy, middle, conv.temporal[:, :, None, None])
    d_video, d_spatial = _correlated_backward(d_middle, widened(x).reshape(y.shape), conv.spatial[:, None])
    dx.copy_(d_video.reshape(x.shape))
    return Conv(d_spatial.view(-1, 5, 5), d_temporal)


@without_autocast
def transitions(k: Tensor, v: Tensor, beta: Tensor, frames: int, rule: str) -> Transitions:
    keys, _, betas, weighted = _statistics_operands(k, v, beta, frames)
    scale = 1 if rule == "vdn_solve" else 1 / keys.shape[3]
    a = (betas * keys).mT @ keys * scale
    b = weighted.mT @ keys * scale**0.5
    identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    if rule == "sana_scaled":
        return Transitions(identity - a, b)
    inverse = torch.linalg.inv_ex(identity + a).inverse.contiguous()
    return Transitions(inverse, b @ inverse)


@without_autocast
def transitions_backward(
    d: Transitions, result: Transitions, k: Tensor, v: Tensor, beta: Tensor, rule: str, d_beta: Tensor
) -> tuple[Tensor, Tensor]:
    keys, values, betas, weighted = _statistics_operands(k, v, beta, result.carry.shape[1])
    scale = 1 if rule == "vdn_solve" else 1 / keys.shape[3]

    # Go back through the inverse, or through `I - A`.
    if rule == "sana_scaled":
        da, db = -d.carry, d.write
    else:
        da = -(result.carry @ d.carry + result.write.mT @ d.write) @ result.carry
        db = d.write @ result.carry

    # Go back through the statistics.
    da = da * scale
    db = db * scale**0.5
    d_keys = keys @ (da + da.mT)
    d_weighted = keys @ db.mT
    d_beta.copy_(_by_token((d_keys * keys / 2 + d_weighted * values).sum(-1)))
    return _by_token(betas * d_keys + weighted @ db).to(k.dtype), _by_token(betas * d_weighted).to(k.dtype)


@without_autocast
def recall(readers: Readers, memory: Memory, out: Tensor) -> None:
    states = torch.add(*(_gathered(memory, _scanned(memory, step), step) for step in (1, -1)))
    readouts = _by_token(_queries(readers, states.shape[1]) @ states.mT)
    out.copy_(readouts * _inverse_rms(readouts, readers.eps) * readers.weight.to(readouts.dtype) * readers.gate)


@without_autocast
def recall_backward(d_out: Tensor, readers: Readers, memory: Memory, dq: Tensor, d_gate: Tensor) -> RecallGradients:
    # Recompute the readouts.
    scans = {step: _scanned(memory, step) for step in (1, -1)}
    states = torch.add(*(_gathered(memory, scan, step) for step, scan in scans.items()))
    queries = _queries(readers, states.shape[1])
    readouts = _by_token(queries @ states.mT)

    # Go back through the epilogue and the readout.
    d_out = widened(d_out)
    weight = readers.weight.to(readouts.dtype)
    rstd = _inverse_rms(readouts, readers.eps)
    normed = readouts * rstd
    d_normed = d_out * readers.gate * weight
    d_gate.copy_(d_out * normed * weight)
    d_readouts = _by_frame(rstd * (d_normed - normed * (d_normed * normed).mean(-1, keepdim=True)), states.shape[1])
    dq.copy_(_activated_backward(_by_token(d_readouts @ states), widened(readers.q), True))

    # Go back through the gather and both scans.
    d = Transitions(*map(torch.zeros_like, memory.transitions))
    d_alpha = torch.zeros_like(memory.alpha)
    d_states = d_readouts.mT @ queries
    d_start = torch.add(*(_scan_backward(d_states, memory, scan, step, d, d_alpha) for step, scan in scans.items()))
    d_weight = (d_out * readers.gate * normed).sum((0, 1, 2))
    return RecallGradients(d, d_alpha, None if memory.start is None else d_start, d_weight)


def _by_frame(x: Tensor, frames: int) -> Tensor:
    return torch.unflatten(widened(x), 1, (frames, -1)).transpose(2, 3)


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(2, 3).flatten(1, 2).contiguous()


def _activated_backward(d: Tensor, y: Tensor, l2norm: bool) -> Tensor:
    if l2norm:
        z = silu(y)
        squares = z.square().sum(-1, keepdim=True)
        along = torch.where(squares < FLOOR, 0, (d * z).sum(-1, keepdim=True) / squares)
        d = (d - z * along) * squares.clamp_min(FLOOR).rsqrt()
    return d * y.sigmoid() * (1 + y * (-y).sigmoid())


def _convolved(x: Tensor, conv: Conv, grid: tuple[int, int, int]) -> tuple[Tensor, Tensor]:
    """Returns x after the spatial taps, and after the temporal ones too. Both are `[B, F, height, width, C]`."""
    middle = widened(_correlated(widened(x).reshape(len(x), *grid, -1), conv.spatial[:, None]).to(x.dtype))
    return middle, _correlated(middle, conv.temporal[:, :, None, None])


def _shifted(video: Tensor, taps: Tensor) -> Iterator[Tensor]:
    """Yields what each tap of `[C, frames, rows, columns]` multiplies, with zeros beyond the edges."""
    _, frames, height, width, _ = video.shape
    padded = pad(video, (0, 0, *(size // 2 for size in taps.shape[:0:-1] for _ in range(2))))
    for f, y, x in product(*map(range, taps.shape[1:])):
        yield padded[:, f : f + frames, y : y + height, x : x + width]


def _correlated(video: Tensor, taps: Tensor) -> Tensor:
    acc = video.new_zeros(video.shape)
    for shifted, tap in zip(_shifted(video, taps), taps.flatten(1).T.to(video.dtype), strict=True):
        acc.addcmul_(shifted, tap)
    return acc


def _correlated_backward(d: Tensor, video: Tensor, taps: Tensor) -> tuple[Tensor, Tensor]:
    d_taps = torch.stack([(d * shifted).sum((0, 1, 2, 3)) for shifted in _shifted(video, taps)], 1)
    return _correlated(d, taps.flip(1, 2, 3)), d_taps


def _statistics_operands(k: Tensor, v: Tensor, beta: Tensor, frames: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns k, v, β and the rounded βv, by frames."""
    keys = _by_frame(k, frames)
    values = _by_frame(v, frames)
    betas = _by_frame(beta[..., None].to(keys.dtype), frames)
    return keys, values, betas, widened((betas * values).to(v.dtype))


def _queries(readers: Readers, frames: int) -> Tensor:
    return _by_frame(activated(widened(readers.q), True).to(readers.q.dtype), frames)


def _inverse_rms(readouts: Tensor, eps: float) -> Tensor:
    return (readouts.square().mean(-1, keepdim=True) + eps).rsqrt()


def _scanned(memory: Memory, step: int) -> list[Tensor]:
    """Entry n is the state after n frames: the first n if `step` is 1, the last n if it is -1."""
    carry, write = memory.transitions
    scan = [torch.zeros_like(write[:, 0]) if memory.start is None else memory.start]
    for f in range(write.shape[1])[::step]:
        scan.append(scan[-1] * memory.alpha[:, f, :, None] @ carry[:, f] + write[:, f])
    return scan


def _bridges(memory: Memory, step: int) -> Iterator[tuple[int, slice, Tensor]]:
    """Yields for each frame the entry of the scan that it reads, the frames from there to itself, and their decay."""
    frames = memory.alpha.shape[1]
    for t in range(frames):
        lo, hi = memory.window.bounds(t)
        lo = max(lo, 0)
        hi = min(hi, frames - 1)
        entry, span = (lo, slice(lo, t + 1)) if step == 1 else (frames - 1 - hi, slice(t, hi + 1))
        span = span if memory.is_bridged else slice(0)
        yield entry, span, memory.alpha[:, span].clamp_min(FLOOR).prod(1)


def _gathered(memory: Memory, scan: list[Tensor], step: int) -> Tensor:
    return torch.stack([scan[entry] * decay[:, :, None] for entry, _, decay in _bridges(memory, step)], 1)


def _scan_backward(
    d_states: Tensor, memory: Memory, scan: list[Tensor], step: int, d: Transitions, d_alpha: Tensor
) -> Tensor:
    """The backward of `_gathered` and `_scanned`. Adds to `d` and `d_alpha`, and returns the start's gradient."""
    d_scan = [torch.zeros_like(state) for state in scan]

    # Each frame's gradient goes to the entry that it read, and to the α of its bridge.
    for t, (entry, span, decay) in enumerate(_bridges(memory, step)):
        d_scan[entry] += d_states[:, t] * decay[:, :, None]
        d_log = (d_states[:, t] * scan[entry]).sum(-2) * decay
        alpha = memory.alpha[:, span]
        d_alpha[:, span] += torch.where(alpha < FLOOR, 0, d_log[:, None] / alpha)

    # Each entry's gradient then goes back through the frame before it.
    for n, f in reversed(list(enumerate(range(d_states.shape[1])[::step]))):
        alpha = memory.alpha[:, f, :, None]
        d_decayed = d_scan[n + 1] @ memory.transitions.carry[:, f].mT
        d.write[:, f] += d_scan[n + 1]
        d.carry[:, f] += (scan[n] * alpha).mT @ d_scan[n + 1]
        d_alpha[:, f] += (d_decayed * scan[n]).sum(-2)
        d_scan[n] += d_decayed * alpha
    return d_scan[0]
