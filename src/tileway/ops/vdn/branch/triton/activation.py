"""The features of k and v: their convolutions and activation, forward and backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tileway.kernels_triton.common.launch import cdiv, launch, strided
from tileway.kernels_triton.vdn import schedules
from tileway.kernels_triton.vdn.features import vdn_activation, vdn_conv_backward, vdn_features
from tileway.kernels_triton.vdn.patches import ROWS, TAPS
from tileway.kernels_triton.vdn.schedules import Patch
from tileway.ops.operands import readable
from tileway.ops.vdn.branch.interface import Conv

Grid = tuple[int, int, int]
SPATIAL_TAPS = 25


def features(x: Tensor, conv: Conv | None, grid: Grid, l2norm: bool) -> Tensor:
    x = readable(x)
    out = x.new_empty(x.shape)
    if conv is None:
        _launch_activation(x, None, out, l2norm)
    else:
        operands = strided(x), _pack_taps(conv, x), strided(out)
        _launch_patches(vdn_features, schedules.FEATURES, x, grid, *operands, L2NORM=l2norm, BACKWARD=False)
    return out


def features_backward(
    d_features: Tensor, x: Tensor, conv: Conv | None, grid: Grid, l2norm: bool, dx: Tensor
) -> Conv | None:
    x = readable(x)
    d_features = readable(d_features)
    if conv is None:
        _launch_activation(x, d_features, dx, l2norm)
        return None

    # The first kernel overwrites `d_features` with the gradient before the activation, which is always bf16.
    taps = _pack_taps(conv, x)
    operands = strided(x), taps, strided(d_features)
    _launch_patches(vdn_features, schedules.ACTIVATION_BACKWARD, x, grid, *operands, L2NORM=l2norm, BACKWARD=True)
    dy = strided(d_features.view(torch.bfloat16))

    # Each program of the second leaves its own share of the taps' gradient.
    batch, _, heads, dim = x.shape
    runs, patches = _count_patches(schedules.CONV_BACKWARD, grid)
    d_taps = taps.new_empty(batch * runs, heads, patches, TAPS.value, dim)
    _launch_patches(vdn_conv_backward, schedules.CONV_BACKWARD, x, grid, dy, strided(x), taps, strided(dx), d_taps)
    spatial, temporal = torch.split(d_taps.sum((0, 2)).mT, SPATIAL_TAPS, -1)
    return Conv(spatial.contiguous().view(-1, 5, 5), temporal.contiguous().view(-1, 5))


def _pack_taps(conv: Conv, x: Tensor) -> Tensor:
    """Returns the weights as `patches.load_taps` reads them."""
    heads, dim = x.shape[2:]
    taps = x.new_empty(heads, TAPS.value, dim, dtype=torch.float32)
    for part, weights in zip(torch.split(taps.mT, SPATIAL_TAPS, -1), conv, strict=True):
        part.copy_(weights.reshape(part.shape))
    return taps


def _count_patches(patch: Patch, grid: Grid) -> tuple[int, int]:
    """Returns the number of runs of frames, and the number of patches in a frame."""
    frames, height, width = grid
    return cdiv(frames, patch.frames), cdiv(height, ROWS.value) * cdiv(width, patch.columns)


def _launch_patches(kernel: Any, patch: Patch, x: Tensor, grid: Grid, *operands: object, **flags: bool) -> None:
    batch, _, heads, dim = x.shape
    runs, patches = _count_patches(patch, grid)
    # The widest head has an SM's registers to itself in any case, and a third stage would not fit 99 KiB.
    registers, stages = (patch.registers, patch.stages) if dim <= 128 else (None, 2)
    sizes = heads, *grid, cdiv(grid[0], runs), dim, patch.columns, stages
    options = {"num_warps": max(dim // 32, 1), "maxnreg": registers}
    launch(kernel, x.device, batch * runs * heads * patches, *operands, *sizes, **flags, **options)


def _launch_activation(x: Tensor, d_features: Tensor | None, out: Tensor, l2norm: bool) -> None:
    batch, length, heads, dim = x.shape
    tokens = schedules.ACTIVATION_ELEMENTS // dim
    operands = strided(x), None if d_features is None else strided(d_features), strided(out)
    programs = batch * heads * cdiv(length, tokens)
    launch(vdn_activation, x.device, programs, *operands, heads, length, DIM=dim, TOKENS=tokens, L2NORM=l2norm)
