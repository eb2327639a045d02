"""A tiling's index tables on a device. They are built once on the host and shared by the fast routes."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tileway.ops.block_sparse.slots import slots
from tileway.ops.block_sparse.tiling import Tiling
from tileway.runtime.constants import on_device


class Members(NamedTuple):
    tokens: Tensor  # int32 [tiles, volume]: each tile's tokens, then -1
    counts: Tensor  # int32 [tiles]


class Groups(NamedTuple):
    """The fields of `Slots` with the same names."""

    tokens: Tensor
    tiles: Tensor


def members(tiling: Tiling, device: torch.device) -> Members:
    return Members(*on_device(device, _members, tiling))


def groups(tiling: Tiling, device: torch.device) -> Groups:
    return Groups(*on_device(device, _groups, tiling))


def _members(tiling: Tiling) -> Members:
    numbered = torch.arange(1, tiling.num_tokens + 1, dtype=torch.int32, device="cpu")
    return Members(tiling.tile(numbered[None]).view(-1, tiling.volume) - 1, tiling.sizes("cpu"))


def _groups(tiling: Tiling) -> Groups:
    return Groups(*slots(tiling)[:2])
