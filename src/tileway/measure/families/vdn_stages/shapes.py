"""Inputs like a model's, for the examples, the smoke checks and the benchmarks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tileway.ops.vdn.bounds import window_bounds
from tileway.ops.vdn.stages.arguments import TAPS

CHUNK, RADIUS, EPS = 5, 1, 1e-6


@dataclass(frozen=True)
class Shape:
    """The sizes and type of a call. If `is_fused`, its tokens are views of a fused QKV tensor."""

    frames: int
    per_frame: int
    heads: int
    dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    is_fused: bool = False

    def __str__(self) -> str:
        return f"{self.frames}x{self.per_frame} tokens {self.heads}x{self.dim}"

    def tokens(self, device: torch.device) -> Tensor:
        shape = self.frames * self.per_frame, 3 if self.is_fused else 1, self.heads, self.dim
        return torch.randn(shape, dtype=self.dtype, device=device)[:, -1]


H3, SMALL = Shape(102, 24 * 42, 14), Shape(17, 35, 2, 32, torch.float32)


def temporal_conv_act(shape: Shape, device: torch.device) -> dict[str, Any]:
    x = shape.tokens(device).view(shape.frames, shape.per_frame, -1)
    weight = 0.4 * torch.randn(x.shape[2], TAPS, dtype=shape.dtype, device=device)
    return {"x": x, "weight": weight, "heads": shape.heads, "head_dim": shape.dim, "l2norm": True}


def silu_l2norm(shape: Shape, device: torch.device) -> dict[str, Any]:
    """A fused view stands for the queries, which the readout wants frame-major."""
    return {"tokens": shape.tokens(device), "l2norm": True, "per_frame": shape.per_frame if shape.is_fused else None}


def frame_stats_prep(shape: Shape, device: torch.device) -> dict[str, Any]:
    key, value = shape.tokens(device), shape.tokens(device)
    beta = torch.rand(key.shape[:2], dtype=shape.dtype, device=device)
    return {"key": key, "value": value, "beta": beta, "frames": shape.frames, "per_frame": shape.per_frame}


def linear_epilogue(shape: Shape, device: torch.device) -> dict[str, Any]:
    readout = torch.randn(shape.frames, shape.heads, shape.per_frame, shape.dim, dtype=shape.dtype, device=device)
    weight = torch.randn(shape.dim, dtype=shape.dtype, device=device)
    return {"readout": readout, "weight": weight, "gate": shape.tokens(device), "eps": EPS}


def gather_linear_state(shape: Shape, device: torch.device) -> dict[str, Any]:
    """The states are fp32, and only the result has `shape.dtype`."""
    states = shape.frames, shape.heads, shape.dim, shape.dim
    return {
        "prefix": torch.randn(states, device=device),
        "suffix": torch.randn(states, device=device),
        "alpha": 1 - torch.rand(states[:3], device=device) / 4,
        "bounds": window_bounds(shape.frames, CHUNK, RADIUS),
        "text_state": torch.randn(states[1:], device=device),
        "out_dtype": shape.dtype,
    }


def split(arguments: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The tensors, and the rest."""
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    return tensors, {name: x for name, x in arguments.items() if name not in tensors}
