"""Inputs like a model's, for the smoke checks and the benchmarks."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

CONVS = ("k_spatial", "k_temporal", "v_spatial", "v_temporal")


@dataclass(frozen=True)
class Shape:
    """The shape of one call of `linear_branch`."""

    name: str
    grid: tuple[int, int, int]
    heads: int
    head_dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    batch: int = 1

    def prompt(self, tokens: int, device: torch.device) -> dict[str, Tensor]:
        """The tensors of `text_state`."""
        noise = partial(torch.randn, self.batch, tokens, self.heads, dtype=self.dtype, device=device)
        return {"k": noise(self.head_dim), "v": noise(self.head_dim), "beta": noise().sigmoid()}

    def inputs(self, device: torch.device) -> dict[str, Tensor]:
        """Every tensor of `linear_branch`, named as `with_convs` takes them. The convs keep the variance near 1."""
        noise = partial(torch.randn, dtype=self.dtype, device=device)
        video, heads, dim = self.prompt(math.prod(self.grid), device), self.heads, self.head_dim
        return {
            "q": noise(video["k"].shape),
            **video,
            "gate": noise(video["k"].shape).sigmoid(),
            "alpha": (noise(self.batch, self.grid[0], heads, dim, dtype=torch.float32) + 2).sigmoid(),
            "text_state": noise(self.batch, heads, dim, dim, dtype=torch.float32) / 32,
            "norm_weight": 1 + noise(dim) / 8,
            **{f"{name}_spatial": noise(heads * dim, 5, 5) / 5 for name in "kv"},
            **{f"{name}_temporal": noise(heads * dim, 5) / 5**0.5 for name in "kv"},
        }


def with_convs(function: Callable[..., Tensor], **arguments: Any) -> Tensor:
    """Calls a version of `linear_branch` with each conv given as two tensors, as in `k_spatial` and `k_temporal`."""
    for name in "kv":
        if f"{name}_spatial" in arguments:
            arguments[f"{name}_conv"] = arguments.pop(f"{name}_spatial"), arguments.pop(f"{name}_temporal")
    return function(**arguments)


H3 = Shape("H3, 14 heads", (102, 24, 42), heads=14)
SMALL = Shape("small", (18, 4, 6), heads=2, head_dim=32, dtype=torch.float32)
