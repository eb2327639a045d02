"""Each frame's transition from its tokens, and the backward of that."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tileway.kernels_triton.common.launch import launch, strided
from tileway.kernels_triton.vdn.vdn_inverse import vdn_inverse
from tileway.kernels_triton.vdn.vdn_inverse_backward import vdn_inverse_backward
from tileway.kernels_triton.vdn.vdn_statistics import vdn_statistics
from tileway.kernels_triton.vdn.vdn_statistics_backward import vdn_statistics_backward
from tileway.ops.operands import readable
from tileway.ops.vdn.branch.interface import Transitions
from tileway.routing.devices import major_of


class Tile(NamedTuple):
    slab: int  # rows or columns of a matrix that a program takes at once
    step: int  # tokens or channels in a turn of its loop
    warps: int
    stages: int


class Plan(NamedTuple):
    statistics: Tile
    inverse: Tile
    inverse_backward: Tile
    statistics_backward: Tile


# For heads of 128 on Hopper, for heads of up to 128 in 99 KiB of shared memory, and for heads of 256.
HOPPER = Plan(Tile(64, 64, 4, 4), Tile(64, 64, 4, 2), Tile(128, 64, 8, 3), Tile(128, 128, 8, 2))
NARROW = Plan(Tile(64, 32, 4, 3), Tile(64, 32, 4, 2), Tile(64, 32, 4, 2), Tile(32, 32, 4, 2))
WIDE = Plan(Tile(32, 32, 4, 2), Tile(16, 16, 8, 1), Tile(32, 16, 8, 1), Tile(16, 32, 4, 1))


def transitions(k: Tensor, v: Tensor, beta: Tensor, frames: int, rule: str) -> Transitions:
    weights, dim, plan = _by_frames(beta, frames), k.shape[3], _plan(k)
    batch, _, heads, tokens = weights.shape
    carry, write = (weights.new_empty(batch, frames, heads, dim, dim) for _ in range(2))
    matrices = batch * frames * heads
    launch(
        vdn_statistics, k.device, matrices * _slabs(plan.statistics, dim),
        strided(readable(k)), strided(readable(v)), weights, carry, write, *_scales(rule, tokens),
        frames, heads, tokens, *_sizes(plan.statistics, dim), **_options(plan.statistics),
    )  # fmt: skip
    if rule != "sana_scaled":
        launch(vdn_inverse, k.device, matrices, carry, write, *_sizes(plan.inverse, dim), **_options(plan.inverse))
    return Transitions(carry, write)


def transitions_backward(
    d: Transitions, result: Transitions, k: Tensor, v: Tensor, beta: Tensor, rule: str, d_beta: Tensor
) -> tuple[Tensor, Tensor]:
    (batch, frames, heads, dim, _), plan = d.carry.shape, _plan(k)
    weights, matrices, (da, db) = _by_frames(beta, frames), batch * frames * heads, d
    if rule != "sana_scaled":
        da, db, tile = torch.empty_like(da), torch.empty_like(db), plan.inverse_backward
        programs = matrices * _slabs(tile, dim)
        launch(vdn_inverse_backward, k.device, programs, *d, *result, da, db, *_sizes(tile, dim), **_options(tile))

    tokens, tile = weights.shape[3], plan.statistics_backward
    dk, dv, slabs = k.new_empty(k.shape), k.new_empty(k.shape), _slabs(tile, dim)
    shares = weights.new_empty(batch, frames, heads, slabs, tokens)
    launch(
        vdn_statistics_backward, k.device, matrices * slabs,
        da, db, strided(readable(k)), strided(readable(v)), weights, strided(dk), strided(dv), shares,
        *_scales(rule, tokens), frames, heads, tokens, *_sizes(tile, dim), **_options(tile),
    )  # fmt: skip
    total = shares.sum(3) if slabs > 1 else shares.squeeze(3)
    torch.unflatten(d_beta, 1, (frames, tokens)).copy_(total.transpose(2, 3))
    return dk, dv


def _by_frames(beta: Tensor, frames: int) -> Tensor:
    """As contiguous fp32 `[B, F, H, S]`: a kernel can fetch that ahead, and β's own type makes no variant."""
    view = torch.unflatten(beta, 1, (frames, -1)).transpose(2, 3)
    return beta.new_empty(view.shape, dtype=torch.float32).copy_(view)


def _scales(rule: str, tokens: int) -> tuple[float, float]:
    """What A is multiplied by before it is added to I, and what B is."""
    if rule == "vdn_solve":
        return 1.0, 1.0
    return (-1 if rule == "sana_scaled" else 1) / tokens, tokens**-0.5


def _plan(k: Tensor) -> Plan:
    if k.shape[3] > 128:
        return WIDE
    return HOPPER if k.shape[3] == 128 and major_of(k.device) == 9 else NARROW


def _slabs(tile: Tile, dim: int) -> int:
    return -(-dim // tile.slab)


def _sizes(tile: Tile, dim: int) -> tuple[int, int, int]:
    return dim, min(tile.slab, dim), min(tile.step, dim)


def _options(tile: Tile) -> dict[str, int]:
    return {"num_warps": tile.warps, "num_stages": tile.stages}
