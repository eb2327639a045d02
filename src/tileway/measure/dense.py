"""PyTorch's `scaled_dot_product_attention`, as the peer that several families are timed against."""

from __future__ import annotations

import warnings
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from tileway.measure.cases import Peer


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return scaled_dot_product_attention(q, k, v, enable_gqa=True)


def heads_first_views(q: Tensor, k: Tensor, v: Tensor, **_: Tensor) -> dict[str, Tensor]:
    """The same memory, with its axes in SDPA's order."""
    return {"q": q.transpose(1, 2), "k": k.transpose(1, 2), "v": v.transpose(1, 2)}


def heads_first_copies(**inputs: Tensor) -> dict[str, Tensor]:
    """q, k and v as contiguous `[batch, heads, seq, dim]`."""
    # `contiguous` would leave the strides of an axis of length 1 as they are, and cuDNN reads those too.
    return {name: x.new_empty(x.shape).copy_(x) for name, x in heads_first_views(**inputs).items()}


def _only(backend: str) -> AbstractContextManager[object]:
    return sdpa_kernel(getattr(SDPBackend, backend))


SDPA = Peer("SDPA", _sdpa, arrange=heads_first_copies)
CUDNN = replace(SDPA, name="SDPA cuDNN", setting=partial(_only, "CUDNN_ATTENTION"))
FLASH = replace(SDPA, name="SDPA FlashAttention", setting=partial(_only, "FLASH_ATTENTION"))
SDPA_NAMES = (CUDNN.name, FLASH.name)
EXACT = "attends to every key, and quantises nothing"


def sdpa_backends(device: torch.device) -> list[Peer]:
    """The bare call in its own layout: on each fast back end of a GPU, or as a CPU runs it."""
    return [CUDNN, FLASH] if device.type == "cuda" else [SDPA]


def dense_attention(device: torch.device) -> Peer:
    """Attention over all tokens in tileway's layout, on cuDNN where that runs: it is the fastest on Hopper."""
    if device.type == "cuda" and _cudnn_runs(device):
        return Peer("dense cuDNN", _dense, CUDNN.setting, yardstick=True, caveat=EXACT)
    return Peer("dense SDPA", _dense, yardstick=True, caveat=EXACT)


def _dense(q: Tensor, k: Tensor, v: Tensor, **_: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return scaled_dot_product_attention(q, k, v, enable_gqa=q.shape[1] != k.shape[1]).transpose(1, 2)


@cache
def _cudnn_runs(device: torch.device) -> bool:
    x = torch.zeros(1, 128, 1, 128, dtype=torch.bfloat16, device=device)
    with CUDNN.setting(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            _dense(x, x, x)
        except RuntimeError:
            return False
    return True
