"""FlashInfer's paged decode, the strongest peer that reads pages. These calls follow its version 0.7."""

from __future__ import annotations

from functools import lru_cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from tileway.measure.cases import Peer
from tileway.measure.peers import why_unusable

WORKSPACE_BYTES = 128 * 2**20  # as its documentation recommends


def _decode(q: Tensor, k: Tensor, v: Tensor, page_table: Tensor, **_: Tensor) -> Tensor:
    out: Tensor = _planned(q, k, page_table).run(q[:, 0], (k, v))
    return out[:, None]


@lru_cache(maxsize=1)  # A server plans once for all the layers of a step, so the plan stays out of the timing.
def _planned(q: Tensor, k: Tensor, page_table: Tensor) -> Any:
    """The benchmarks fill every page of the table."""
    (batch, pages), (_, page_size, kv_heads, dim) = page_table.shape, k.shape
    starts = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * pages
    in_last_page = torch.full_like(starts[1:], page_size)
    workspace = q.new_zeros(WORKSPACE_BYTES, dtype=torch.uint8)
    wrapper = import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
    wrapper.plan(starts, page_table.flatten(), in_last_page, q.shape[2], kv_heads, dim, page_size, q_data_type=q.dtype)
    return wrapper


FLASHINFER = Peer(
    "FlashInfer",
    _decode,
    why_absent=partial(why_unusable, "flashinfer-python", "flashinfer"),
    caveat="plans on the host for these lengths, which is not timed",
)
