"""The features of k and v: their convolutions and activation, forward and backward."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileway.kernels_triton.common.launch import launch, strided
from tileway.kernels_triton.vdn.vdn_conv import ROWS, TAPS
from tileway.kernels_triton.vdn.vdn_conv_backward import vdn_conv_backward
from tileway.kernels_triton.vdn.vdn_features import vdn_features
from tileway.kernels_triton.vdn.vdn_features_bare import vdn_features_bare
from tileway.ops.operands import readable
from tileway.ops.vdn.branch.interface import Conv

Grid = tuple[int, int, int]


class Patch(NamedTuple):
    """What a program of the convolutions owns, and how it runs."""

    columns: int
    frames: int  # at most; a run also reads two frames on either side
    registers: int  # a thread: 168 fit three programs of four warps into an SM, and 255 two
    stages: int = 3


FORWARD = Patch(columns=4, frames=64, registers=168)
ACTIVATION_BACKWARD = Patch(columns=6, frames=64, registers=255)
CONV_BACKWARD = Patch(columns=3, frames=64, registers=255)
BARE_ELEMENTS = 2048  # a program, where there is no convolution


def features(x: Tensor, conv: Conv | None, grid: Grid, l2norm: bool) -> Tensor:
    x, out = readable(x), x.new_empty(x.shape)
    if conv is None:
        _bare(x, None, out, l2norm)
    else:
        _by_patches(vdn_features, FORWARD, x, grid, (strided(x), _taps(conv, x), strided(out)), l2norm, False)
    return out


def features_backward(
    d_features: Tensor, x: Tensor, conv: Conv | None, grid: Grid, l2norm: bool, dx: Tensor
) -> Conv | None:
    x, d_features = readable(x), readable(d_features)
    if conv is None:
        _bare(x, d_features, dx, l2norm)
        return None
    (batch, _, heads, dim), taps = x.shape, _taps(conv, x)
    _by_patches(vdn_features, ACTIVATION_BACKWARD, x, grid, (strided(x), taps, strided(d_features)), l2norm, True)

    runs, patches = _counts(CONV_BACKWARD, grid)
    partials = taps.new_empty(batch * runs, heads, patches, TAPS.value, dim)
    operands = strided(d_features.view(torch.bfloat16)), strided(x), taps, strided(dx), partials
    _by_patches(vdn_conv_backward, CONV_BACKWARD, x, grid, operands)
    spatial, temporal = torch.split(partials.sum((0, 2)).mT, 25, -1)
    return Conv(spatial.contiguous().view(-1, 5, 5), temporal.contiguous().view(-1, 5))


def _taps(conv: Conv, x: Tensor) -> Tensor:
    """The weights as `vdn_conv.load_taps` reads them."""
    heads, dim = x.shape[2:]
    taps = x.new_empty(heads, TAPS.value, dim, dtype=torch.float32)
    for part, weights in zip(torch.split(taps.mT, 25, -1), conv, strict=True):
        part.copy_(weights.reshape(part.shape))
    return taps


def _counts(patch: Patch, grid: Grid) -> tuple[int, int]:
    """The runs of frames, and the patches of a frame."""
    frames, height, width = grid
    return -(-frames // patch.frames), -(-height // ROWS.value) * -(-width // patch.columns)


def _by_patches(kernel: Any, patch: Patch, x: Tensor, grid: Grid, operands: tuple[object, ...], *flags: bool) -> None:
    (batch, _, heads, dim), (runs, patches) = x.shape, _counts(patch, grid)
    # The widest head has an SM's registers to itself in any case, and a third stage would not fit 99 KiB.
    registers, stages = (patch.registers, patch.stages) if dim <= 128 else (None, 2)
    sizes = heads, *grid, -(-grid[0] // runs), dim, patch.columns, stages
    options = {"num_warps": max(dim // 32, 1), "maxnreg": registers}
    launch(kernel, x.device, batch * runs * heads * patches, *operands, *sizes, *flags, **options)


def _bare(x: Tensor, d_features: Tensor | None, out: Tensor, l2norm: bool) -> None:
    batch, length, heads, dim = x.shape
    tokens = BARE_ELEMENTS // dim
    operands = strided(x), None if d_features is None else strided(d_features), strided(out)
    programs = batch * heads * -(-length // tokens)
    launch(vdn_features_bare, x.device, programs, *operands, heads, length, dim, tokens, l2norm)
