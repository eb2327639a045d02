"""What the benchmarks of this family are timed against."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from torch import Tensor

import tileway
from tileway.measure.cases import Peer
from tileway.measure.families.decode import oracle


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


CONTIGUOUS = Peer(
    "contiguous cubin", tileway.decode_attention, partial(tileway.use_route, decode_attention="cubin"), arrange=_unpaged
)
BF16_CACHE = replace(CONTIGUOUS, name="bf16 cubin", arrange=_widened)
TEN_CACHES = replace(CONTIGUOUS, name="ten caches", yardstick=True, arrange=_in_ten)  # of the same keys
# It reads k and writes as much: the traffic of reading k and v. In a graph, `clone` would use the slower copy engine.
KEY_COPY = Peer("device copy", _negated, yardstick=True)
MERGE_CHAIN = Peer("PyTorch chain", _merge)
