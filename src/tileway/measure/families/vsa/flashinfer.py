"""FlashInfer's VSA kernel for Hopper, which has no backward. These calls follow its version 0.7.8."""

from __future__ import annotations

from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from tileway.measure.cases import Peer
from tileway.measure.dense import heads_first_copies
from tileway.measure.families.vsa.peers import why_not_on_hopper

MAX_TOPK = 64


def block_sparse(topk: int) -> Peer:
    """The peer for a mask with that many blocks in each row."""
    caveat = "plans on the host for this mask, which is not timed"
    return Peer(
        "FlashInfer block-sparse", _attend, why_absent=partial(_why_absent, topk), arrange=_arrange, caveat=caveat
    )


def _why_absent(topk: int) -> str:
    if topk > MAX_TOPK:
        return f"it is timed only where a row has at most {MAX_TOPK} blocks, which is its limit"
    return why_not_on_hopper("flashinfer-python", "flashinfer.cake_vsa_sm90")


def _arrange(mask: Tensor, **qkv: Tensor) -> dict[str, Tensor]:
    """FlashInfer takes one sequence, heads first, with no batch axis."""
    return {name: x[0] for name, x in (heads_first_copies(**qkv) | {"mask": mask}).items()}


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    out: Tensor = _planned(mask, q.shape[-1], q.dtype).run(q, k, v)
    return out.transpose(0, 1)[None]


@lru_cache(maxsize=1)  # The call that is checked plans and compiles, so neither is timed.
def _planned(mask: Tensor, head_dim: int, dtype: torch.dtype) -> Any:
    heads, rows, columns = mask.shape
    sizes = (torch.full((heads, count), 64, dtype=torch.int32) for count in (rows, columns))
    workspace = mask.new_empty(0, dtype=torch.uint8)  # This back end reads only its device.
    wrapper = import_module("flashinfer").VariableBlockSparseAttentionWrapper(workspace, backend="cake")
    wrapper.plan(mask, *sizes, heads, heads, head_dim, q_data_type=dtype)
    return wrapper
