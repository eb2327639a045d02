"""What the benchmarks of this family are timed against."""

from __future__ import annotations

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import tileway
from tileway.measure.cases import Peer
from tileway.measure.families.decode import oracle


def _sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return scaled_dot_product_attention(q, k, v, enable_gqa=True)


def _heads_first(**inputs: Tensor) -> dict[str, Tensor]:
    # `contiguous` would leave the strides of an axis of length 1 as they are, and cuDNN reads those too.
    views = {name: x.transpose(1, 2) for name, x in inputs.items()}
    return {name: x.new_empty(x.shape).copy_(x) for name, x in views.items()}


def _only(backend: str) -> AbstractContextManager[object]:
    return sdpa_kernel(getattr(SDPBackend, backend))


def _unpaged(k: Tensor, v: Tensor, page_table: Tensor, **others: Tensor) -> dict[str, Tensor]:
    return {"k": k[page_table].flatten(1, 2), "v": v[page_table].flatten(1, 2), **others}


def _widened(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Tensor]:
    return {"q": q, "k": k.to(q.dtype), "v": v.to(q.dtype)}


def _in_ten(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Tensor]:
    return {"q": q.repeat(10, 1, 1, 1), "k": k.view(10, -1, *k.shape[2:]), "v": v.view(10, -1, *v.shape[2:])}


def _negated(k: Tensor, **_: Tensor) -> Tensor:
    return -k


def _merge(outs: Tensor, lses: Tensor) -> Tensor:
    return oracle.merge_attention(outs, lses)[0]


SDPA = Peer("SDPA", _sdpa, arrange=_heads_first)
CUDNN = replace(SDPA, name="SDPA cuDNN", setting=partial(_only, "CUDNN_ATTENTION"))
FLASH = replace(SDPA, name="SDPA FlashAttention", setting=partial(_only, "FLASH_ATTENTION"))
CONTIGUOUS = Peer(
    "contiguous cubin", tileway.decode_attention, partial(tileway.use_route, decode_attention="cubin"), arrange=_unpaged
)
BF16_CACHE = replace(CONTIGUOUS, name="bf16 cubin", arrange=_widened)
TEN_CACHES = replace(CONTIGUOUS, name="ten caches", yardstick=True, arrange=_in_ten)  # of the same keys
# It reads k and writes as much: the traffic of reading k and v. In a graph, `clone` would use the slower copy engine.
KEY_COPY = Peer("device copy", _negated, yardstick=True)
MERGE_CHAIN = Peer("PyTorch chain", _merge)
