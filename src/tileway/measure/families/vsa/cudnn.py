"""cuDNN's block-sparse kernels, the strongest peers of `block_sparse_attention` that take any mask.

They are in the `nvidia-cudnn-frontend` package, and these calls follow its version 1.35.
"""

from __future__ import annotations

from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tileway.measure.cases import Peer
from tileway.measure.dense import heads_first_copies
from tileway.measure.peers import why_unusable
from tileway.measure.site import default_device
from tileway.routing import devices

_API = "cudnn.block_sparse_attention.api"


def _arrange(mask: Tensor, **qkv: Tensor) -> dict[str, Tensor]:
    """cuDNN takes a list of key blocks for each query block. All rows of the benchmarks' masks have one length."""
    blocks = mask.nonzero()[:, 3].reshape(*mask.shape[:3], -1)
    return heads_first_copies(**qkv) | {"blocks": blocks.int()}


class _Attention(torch.autograd.Function):
    """cuDNN has a forward and a backward, but nothing that joins them."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, blocks: Tensor) -> Tensor:
        results = import_module(_API).block_sparse_attention_forward(q, k, v, blocks, sparse_block_size=64)
        out: Tensor = results["o_tensor"]
        ctx.save_for_backward(q, k, v, out, results["lse_tensor"], blocks)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        results = import_module(_API).block_sparse_attention_backward(d_out, *ctx.saved_tensors, sparse_block_size=64)
        return results["dq_tensor"], results["dk_tensor"], results["dv_tensor"], None


def _in_16_bits(q: Tensor, k: Tensor, v: Tensor, blocks: Tensor) -> Tensor:
    out: Tensor = _Attention.apply(q, k, v, blocks)  # type: ignore[no-untyped-call]
    return out.transpose(1, 2)


def _in_fp8(q: Tensor, k: Tensor, v: Tensor, blocks: Tensor) -> Tensor:
    out: Tensor = import_module(_API).block_sparse_attention_fp8_forward(q, k, v, blocks)["o_tensor"]
    return out.transpose(1, 2)


def _too_old_a_chip(_: ModuleType) -> str:
    capability = devices.chip_of(default_device()).capability
    return "" if capability and capability >= (9, 0) else "its kernels need SM90 or newer"


_why_absent = partial(why_unusable, "nvidia-cudnn-frontend", _API, _too_old_a_chip)
BLOCK_SPARSE = Peer(
    "cuDNN block-sparse", _in_16_bits, why_absent=_why_absent, arrange=_arrange, caveat="is handed the mask as lists"
)
BLOCK_SPARSE_FP8 = Peer(
    "cuDNN FP8 block-sparse",
    _in_fp8,
    why_absent=_why_absent,
    arrange=_arrange,
    is_8_bit=True,
    caveat="is handed the mask as lists, and multiplies in FP8",
)
