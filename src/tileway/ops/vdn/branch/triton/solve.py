"""Each frame's transition from its tokens: the statistics and their inverse, forward and backward."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tileway.kernels_triton.common.launch import cdiv, launch, strided
from tileway.kernels_triton.vdn.inverse import vdn_inverse, vdn_inverse_backward
from tileway.kernels_triton.vdn.schedules import SolveTile, solve_tiles
from tileway.kernels_triton.vdn.statistics import vdn_statistics, vdn_statistics_backward
from tileway.ops.operands import readable
from tileway.ops.vdn.branch.interface import Transitions
from tileway.routing.devices import major_of


def transitions(k: Tensor, v: Tensor, beta: Tensor, frames: int, rule: str) -> Transitions:
    betas = _by_frames(beta, frames)
    batch, _, heads, tokens = betas.shape
    dim = k.shape[3]
    tiles = solve_tiles(major_of(k.device), dim)
    matrices = batch * frames * heads

    carry, write = (betas.new_empty(batch, frames, heads, dim, dim) for _ in range(2))
    tensors = strided(readable(k)), strided(readable(v)), betas, carry, write
    programs = matrices * cdiv(dim, tiles.statistics.slab)
    _launch(vdn_statistics, tiles.statistics, k, programs, *tensors, *_scales(rule, tokens), frames, heads, tokens)
    if rule != "sana_scaled":
        _launch(vdn_inverse, tiles.inverse, k, matrices, carry, write)
    return Transitions(carry, write)


def transitions_backward(
    d: Transitions, result: Transitions, k: Tensor, v: Tensor, beta: Tensor, rule: str, d_beta: Tensor
) -> tuple[Tensor, Tensor]:
    batch, frames, heads, dim, _ = d.carry.shape
    betas = _by_frames(beta, frames)
    tokens = betas.shape[3]
    tiles = solve_tiles(major_of(k.device), dim)
    matrices = batch * frames * heads

    # Go back through the inverse, if the rule has one.
    da, db = d
    if rule != "sana_scaled":
        da, db = map(torch.empty_like, d)
        programs = matrices * cdiv(dim, tiles.inverse_backward.slab)
        _launch(vdn_inverse_backward, tiles.inverse_backward, k, programs, *d, *result, da, db)

    # Go back through the statistics. Each slab of channels leaves its own share of dβ.
    slabs = cdiv(dim, tiles.statistics_backward.slab)
    dk, dv = (k.new_empty(k.shape) for _ in range(2))
    d_beta_parts = betas.new_empty(batch, frames, heads, slabs, tokens)
    tensors = da, db, strided(readable(k)), strided(readable(v)), betas, strided(dk), strided(dv), d_beta_parts
    scalars = *_scales(rule, tokens), frames, heads, tokens
    _launch(vdn_statistics_backward, tiles.statistics_backward, k, matrices * slabs, *tensors, *scalars)
    summed = d_beta_parts.sum(3) if slabs > 1 else d_beta_parts.squeeze(3)
    torch.unflatten(d_beta, 1, (frames, tokens)).copy_(summed.transpose(2, 3))
    return dk, dv


def _by_frames(beta: Tensor, frames: int) -> Tensor:
    """Copies β to contiguous fp32 `[B, F, H, S]`: a kernel can prefetch that, and β's own type makes no variant."""
    view = torch.unflatten(beta, 1, (frames, -1)).transpose(2, 3)
    return beta.new_empty(view.shape, dtype=torch.float32).copy_(view)


def _scales(rule: str, tokens: int) -> tuple[float, float]:
    """Returns the factor on A, before it is added to I, and the factor on B."""
    if rule == "vdn_solve":
        return 1.0, 1.0
    return (-1 if rule == "sana_scaled" else 1) / tokens, tokens**-0.5


def _launch(kernel: Any, tile: SolveTile, k: Tensor, programs: int, *operands: object) -> None:
    """Launches a kernel on the device of `k`. Its last parameters are the head size and the tile's two sizes."""
    dim = k.shape[3]
    sizes = dim, min(tile.slab, dim), min(tile.step, dim)
    launch(kernel, k.device, programs, *operands, *sizes, num_warps=tile.warps, num_stages=tile.stages)
