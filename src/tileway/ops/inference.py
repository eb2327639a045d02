"""Argument checks that the inference-only operations share."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tileway.ops import validate


def no_gradients(operation: str, **tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None and x.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"{operation} is inference only, but {name} requires grad: call it under torch.no_grad(), or detach"
            )


def out(value: Any, like: Tensor, shape: tuple[int, ...]) -> Tensor | None:
    """Where the caller wants a result of this shape and of the dtype of `like`, if anywhere."""
    if value is None:
        return None
    x = validate.shaped("out", value, (like.dtype,), like, shape, "the result's")
    for length, stride in zip(x.shape, x.stride(), strict=True):
        if stride == 0 and length > 1 and x.numel() > 0:
            raise ValueError(f"out must have memory for each element, got an expanded tensor with strides {x.stride()}")
    return x
