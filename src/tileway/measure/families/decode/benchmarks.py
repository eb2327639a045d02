"""The benchmarks of decode attention, their peers, and the targets on an H100."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

import tileway
from tileway.measure.accuracy import Deviation, against_truth
from tileway.measure.cases import Benchmark, Mode, Peer, Target, Workload, bar_and_goal, nbytes
from tileway.measure.dense import CUDNN, FLASH, SDPA, SDPA_NAMES, heads_first_views, sdpa_backends
from tileway.measure.families.decode import oracle
from tileway.measure.families.decode.flashinfer import FLASHINFER
from tileway.measure.peers import compiled
from tileway.measure.site import has_targets
from tileway.measure.timing import MAX_HOST_CALLS

PAGE_SIZE = 16
WRONG = 1e-2  # bf16 errs by about 2e-3.


@dataclass(frozen=True)
class Shape:
    """The new tokens of each sequence, against a full cache."""

    batch: int
    heads: int
    kv_heads: int
    keys: int
    head_dim: int = 128
    tokens: int = 1

    def __str__(self) -> str:
        tokens = f" {self.tokens} tokens" if self.tokens > 1 else ""
        return f"batch {self.batch} {self.heads}/{self.kv_heads} heads {self.keys} keys D{self.head_dim}{tokens}"


def _unpaged(k: Tensor, v: Tensor, page_table: Tensor, **others: Tensor) -> dict[str, Tensor]:
    return {"k": k[page_table].flatten(1, 2), "v": v[page_table].flatten(1, 2), **others}


def _widened(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Tensor]:
    return {"q": q, "k": k.to(q.dtype), "v": v.to(q.dtype)}


def _without_new(**inputs: Tensor) -> dict[str, Tensor]:
    return {name: x for name, x in inputs.items() if name not in ("k_new", "v_new")}


def _without_first_token(q: Tensor, **others: Tensor) -> dict[str, Tensor]:
    return {"q": q[:, 1:].contiguous(), **others}


def _in_ten(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Tensor]:
    return {"q": q.repeat(10, 1, 1, 1), "k": k.view(10, -1, *k.shape[2:]), "v": v.view(10, -1, *v.shape[2:])}


def _negated(k: Tensor, **_: Tensor) -> Tensor:
    return -k


def _merge(outs: Tensor, lses: Tensor) -> Tensor:
    return oracle.merge_attention(outs, lses)[0]


CONTIGUOUS = Peer(
    "contiguous cubin", tileway.decode_attention, partial(tileway.use_route, decode_attention="cubin"), arrange=_unpaged
)
BF16_CACHE = replace(CONTIGUOUS, name="bf16 cubin", arrange=_widened, caveat="reads twice the bytes")
READ_ONLY = replace(CONTIGUOUS, name="read-only cubin", arrange=_without_new)
ONE_TOKEN_FEWER = replace(CONTIGUOUS, name="16-token cubin", yardstick=True, arrange=_without_first_token)
# The same keys as a batch of ten show what the length alone costs.
TEN_CACHES = replace(CONTIGUOUS, name="ten caches", yardstick=True, arrange=_in_ten)
# Reading k and writing as much is the traffic of reading k and v.
# In a graph, `clone` would use the slower copy engine.
KEY_COPY = Peer("device copy", _negated, yardstick=True)
MERGE_CHAIN = Peer("PyTorch chain", _merge)


SHORT = (Shape(1, 8, 8, 128, 64), Shape(1, 128, 1, 64), Shape(1, 8, 8, 64, 256))
LONG, BUSY = Shape(1, 32, 8, 32_768), Shape(64, 32, 8, 4096)
MILLION = Shape(1, 8, 2, 1_000_000)
DRAFT = Shape(8, 32, 8, 8192, tokens=17)
HEAD_SIZES = (Shape(8, 32, 8, 8192, 96), Shape(8, 32, 8, 8192, 192))
GROWING, SMALL_GROWING = Shape(1, 32, 8, 1024), Shape(1, 4, 2, 16, 64)  # These are the keys of the first call.

HOST_TARGETS = (Target("bar", "cubin", Mode.HOST, 1.0, SDPA_NAMES), Target("goal", "cubin", Mode.HOST, 12.0))
GROWING_TARGETS = bar_and_goal("cubin", Mode.HOST, 1.2, 0.8, SDPA_NAMES, time=True)
PAGED_TARGETS = bar_and_goal("cubin", Mode.GRAPH, 1 / 1.10, 1 / 1.03, (CONTIGUOUS.name,))
APPEND_TARGETS = bar_and_goal("cubin", Mode.GRAPH, 1.1, 1.03, (READ_ONLY.name,), time=True)
DRAFT_TARGETS = bar_and_goal("cubin", Mode.GRAPH, 2.0, 1.2, (ONE_TOKEN_FEWER.name,), time=True)
TARGETS = {
    **dict.fromkeys(SHORT, (*bar_and_goal("cubin", Mode.GRAPH, 1.0, 1.4, SDPA_NAMES), *HOST_TARGETS)),
    LONG: bar_and_goal("cubin", Mode.GRAPH, 0.95, 1.1, SDPA_NAMES),
    BUSY: (
        Target("bar", "cubin", Mode.GRAPH, 0.95, SDPA_NAMES),
        Target("goal", "cubin", Mode.GRAPH, 1.0, (KEY_COPY.name,)),
    ),
}


def decode_attention(device: torch.device) -> list[Benchmark]:
    """Each shape beside SDPA. Then in shuffled pages, and the long ones in fp8, beside the contiguous bf16 call.

    Last come the calls that write the cache, a long draft, and head sizes that are no power of two.
    """
    if device.type != "cuda":
        small = Benchmark("small", "independent", partial(_contiguous, SHORT[0]), [SDPA], (Mode.FORWARD, Mode.HOST))
        return [small, *_growing_caches(SMALL_GROWING, device, ())]
    benchmarks = []
    for shape, targets in TARGETS.items():
        peers = [CUDNN, FLASH, KEY_COPY] if shape == BUSY else [CUDNN, FLASH]
        modes = (Mode.GRAPH, Mode.HOST) if shape in SHORT else (Mode.GRAPH,)
        paged, paged_peers = partial(_paged, shape), [CONTIGUOUS] if shape in SHORT else [CONTIGUOUS, FLASHINFER]
        benchmarks += [
            Benchmark(str(shape), "independent", partial(_contiguous, shape), peers, modes, targets),
            Benchmark(f"{shape} paged", "independent", paged, paged_peers, (Mode.GRAPH,), PAGED_TARGETS),
        ]
        if shape not in SHORT:
            fp8 = partial(_contiguous, shape, cache=torch.float8_e4m3fn)
            benchmarks.append(Benchmark(f"{shape} fp8", "independent", fp8, [BF16_CACHE], (Mode.GRAPH,)))
    million = partial(_contiguous, MILLION)
    benchmarks.append(Benchmark(str(MILLION), "independent", million, [TEN_CACHES], (Mode.GRAPH,)))
    benchmarks += _growing_caches(GROWING, device, GROWING_TARGETS)
    benchmarks += _writes()
    draft = partial(_contiguous, DRAFT)
    benchmarks.append(Benchmark(str(DRAFT), "independent", draft, [ONE_TOKEN_FEWER], (Mode.GRAPH,), DRAFT_TARGETS))
    benchmarks += [
        Benchmark(str(shape), "independent", partial(_contiguous, shape), [CUDNN, FLASH], (Mode.GRAPH,))
        for shape in HEAD_SIZES
    ]
    return benchmarks if has_targets(device) else [replace(each, targets=()) for each in benchmarks]


def merge_attention(device: torch.device) -> list[Benchmark]:
    """A batch's results from 8 shards of its cache."""
    if device.type != "cuda":
        return [Benchmark("small", "independent", partial(_parts, 2), [MERGE_CHAIN])]
    peers = [MERGE_CHAIN, compiled(MERGE_CHAIN)]
    return [Benchmark("8 parts batch 64", "independent", partial(_parts, 64), peers, (Mode.GRAPH, Mode.HOST))]


def _writes() -> list[Benchmark]:
    """Calls with `k_new` and `v_new`, beside the same calls without."""
    caches = {str(shape): partial(_contiguous, shape) for shape in TARGETS}
    for shape in (LONG, BUSY):
        caches[f"{shape} paged"] = partial(_paged, shape)
        caches[f"{shape} fp8"] = partial(_contiguous, shape, cache=torch.float8_e4m3fn)
    return [
        Benchmark(
            f"{name} append", "independent", partial(_appending, cache), [READ_ONLY], (Mode.GRAPH,), APPEND_TARGETS
        )
        for name, cache in caches.items()
    ]


def _appending(prepare: Callable[[torch.device], Workload], device: torch.device) -> Workload:
    """The new token is the one that ends the cache already, so the call has the same result without it."""
    workload = prepare(device)
    inputs = dict(workload.inputs)
    q, table = inputs["q"], inputs.get("page_table")
    for name in "kv":
        last = inputs[name][:, -1:].to(q.dtype, copy=True)
        inputs[f"{name}_new"] = last if table is None else last[table[:, -1]]
    inputs.setdefault("lengths", torch.full((len(q),), inputs["k"].shape[1], dtype=torch.int32, device=device))
    return replace(workload, inputs=inputs)


def _growing_caches(shape: Shape, device: torch.device, targets: tuple[Target, ...]) -> list[Benchmark]:
    """The host's time in a generation loop, where every call has one more key. SDPA reads the same memory."""
    peers = [replace(peer, arrange=heads_first_views) for peer in sdpa_backends(device)]
    return [
        Benchmark(f"growing {name}", "independent", partial(_growing, shape, view), peers, (Mode.HOST,), targets)
        for name, view in (("slice", _slice), ("DynamicCache", _dynamic_cache))
    ]


def _slice(buffer: Tensor, keys: int) -> Tensor:
    """The filled part of a preallocated cache, whose strides never change."""
    return buffer[:, :keys]


def _dynamic_cache(buffer: Tensor, keys: int) -> Tensor:
    """A contiguous `[B, H, N, D]` seen through a transpose, as transformers gives it. Its strides change with N."""
    batch, _, heads, dim = buffer.shape
    return buffer.as_strided((batch, keys, heads, dim), (heads * keys * dim, dim, keys * dim, 1))


def _growing(shape: Shape, view: Callable[[Tensor, int], Tensor], device: torch.device) -> Workload:
    lengths = range(shape.keys, shape.keys + 1 + MAX_HOST_CALLS)
    q, k, v = _noise(replace(shape, keys=lengths[-1]), device)
    first, *steps = ({"q": q, "k": view(k, keys), "v": view(v, keys)} for keys in lengths)
    return replace(_workload(**first), steps=steps)


def _contiguous(shape: Shape, device: torch.device, cache: torch.dtype = torch.bfloat16) -> Workload:
    q, k, v = _noise(shape, device)
    return _workload(q, k.to(cache), v.to(cache))


def _noise(shape: Shape, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    noise = partial(torch.randn, dtype=torch.bfloat16, device=device)
    q = noise(shape.batch, shape.tokens, shape.heads, shape.head_dim)
    k, v = (noise(shape.batch, shape.keys, shape.kv_heads, shape.head_dim) for _ in range(2))
    return q, k, v


def _workload(q: Tensor, k: Tensor, v: Tensor) -> Workload:
    truth, _ = oracle.decode_attention(q[-1:].double(), k[-1:], v[-1:], return_lse=True)

    def check(out: Tensor) -> Deviation:
        return against_truth("out", out[-1].flatten(), truth.flatten(), WRONG)  # With one token, SDPA's order is ours.

    return Workload({"q": q, "k": k, "v": v}, tileway.decode_attention, check, moved_bytes=nbytes(q, k, v, q))


def _paged(shape: Shape, device: torch.device) -> Workload:
    whole = _contiguous(shape, device)
    order = torch.randperm(shape.batch * shape.keys // PAGE_SIZE, device=device)
    pools = {name: whole.inputs[name].view(-1, PAGE_SIZE, shape.kv_heads, shape.head_dim)[order] for name in "kv"}
    table = order.argsort().int().view(shape.batch, -1)
    lengths = torch.full((shape.batch,), shape.keys, dtype=torch.int32, device=device)
    return replace(whole, inputs={"q": whole.inputs["q"], **pools, "page_table": table, "lengths": lengths})


def _parts(batch: int, device: torch.device) -> Workload:
    outs = torch.randn(8, batch, 1, BUSY.heads, BUSY.head_dim, dtype=torch.bfloat16, device=device)
    lses = torch.randn(outs.shape[:4], device=device)
    check = partial(against_truth, "out", truth=oracle.merge_attention(outs.double(), lses.double())[0], limit=WRONG)
    inputs, moved = {"outs": outs, "lses": lses}, nbytes(outs, lses, outs[0], lses[0])
    return Workload(inputs, lambda outs, lses: tileway.merge_attention(outs, lses)[0], check, moved_bytes=moved)
