"""FlashAttention-4's block-sparse kernels on Hopper, with blocks of 64. These calls follow its version 4.0.0b43."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from tileway.measure.cases import Peer
from tileway.measure.families.vsa.peers import why_not_on_hopper


def _arrange(mask: Tensor, **qkv: Tensor) -> dict[str, Tensor]:
    """The forward takes a list of blocks for each row of the mask, and the backward one for each column."""
    for name, lines in ("row", mask), ("column", mask.mT.contiguous()):
        counts = lines.sum(-1, dtype=torch.int32)
        blocks = (~lines).byte().argsort(stable=True)[..., : int(counts.max())]
        qkv |= {f"{name}_counts": counts, f"{name}_blocks": blocks.int()}
    return qkv | {"zeros": torch.zeros_like(counts)}  # The benchmarks' masks are square.


def _attend(q: Tensor, k: Tensor, v: Tensor, zeros: Tensor, **lists: Tensor) -> Tensor:
    def sparsity(name: str) -> Any:
        """It has one list of partly masked blocks, which stays empty, and one of full blocks."""
        counts, blocks = lists[f"{name}_counts"], lists[f"{name}_blocks"]
        record = import_module("flash_attn.cute.block_sparsity").BlockSparseTensorsTorch
        return record(zeros, blocks, counts, blocks, block_size=(64, 64))

    attend = import_module("flash_attn.cute").flash_attn_func
    out: Tensor = attend(q, k, v, block_sparse_tensors=sparsity("row"), block_sparse_tensors_bwd=sparsity("column"))[0]
    return out


BLOCK_SPARSE = Peer(
    "FlashAttention-4 block-sparse",
    _attend,
    why_absent=partial(why_not_on_hopper, "flash-attn-4", "flash_attn.cute.block_sparsity"),
    arrange=_arrange,
    caveat="is handed the mask as lists",
)
