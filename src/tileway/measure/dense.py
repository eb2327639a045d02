"""Dense attention, the yardstick that several families are timed against."""

from __future__ import annotations

import warnings
from contextlib import AbstractContextManager
from functools import cache

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tileway.measure.cases import Peer


def dense_attention(device: torch.device) -> Peer:
    """`scaled_dot_product_attention` over all tokens, on cuDNN where that runs: it is the fastest on Hopper."""
    if device.type == "cuda" and _cudnn_runs(device):
        return Peer("dense cuDNN", _dense, _on_cudnn, yardstick=True)
    return Peer("dense SDPA", _dense, yardstick=True)


def _on_cudnn() -> AbstractContextManager[object]:
    return sdpa_kernel(SDPBackend.CUDNN_ATTENTION)


def _dense(q: Tensor, k: Tensor, v: Tensor, **_: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)


@cache
def _cudnn_runs(device: torch.device) -> bool:
    x = torch.zeros(1, 128, 1, 128, dtype=torch.bfloat16, device=device)
    with _on_cudnn(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            _dense(x, x, x)
        except RuntimeError:
            return False
    return True
