"""What the benchmarks of this family are timed against."""

from __future__ import annotations

import os
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

import tileway
from tileway.measure.cases import Peer
from tileway.measure.families.vsa.oracle import tile_of_token
from tileway.measure.peers import why_unusable
from tileway.measure.site import default_device, sort_routes
from tileway.ops.vsa.routes import BLOCK_MEAN, VSA
from tileway.routing import devices

FASTVIDEO_CUDA = "FastVideo CUDA"
FASTVIDEO_TRITON = "FastVideo Triton"
FASTVIDEO_NAMES = (FASTVIDEO_CUDA, FASTVIDEO_TRITON)
TRITON_WITHOUT_WGMMA = "Triton without wgmma"


def why_not_on_hopper(package: str, module: str) -> str:
    """The `why_absent` of a peer that is timed only on Hopper."""
    is_hopper = devices.chip_of(default_device()).capability == (9, 0)
    return why_unusable(package, module) if is_hopper else "it is timed only on SM90"


def ten_videos(grid: tuple[int, int, int], topk: int, values: str) -> Peer:
    """The same tokens as a batch of ten videos, which shows what length alone costs. Its time follows `values`."""
    call = partial(tileway.vsa, grid=(grid[0] // 10, *grid[1:]), topk=topk)
    return Peer(f"ten {values} clips", call, yardstick=True, arrange=_in_ten)


def _in_ten(**inputs: Tensor) -> dict[str, Tensor]:
    return {name: x.view(10, -1, *x.shape[2:]) for name, x in inputs.items()}


def triton_without_wgmma(grid: tuple[int, int, int], topk: int) -> Peer:
    """Our `triton` route on Hopper, compiled to `mma.sync` as it is on the chips that have no wgmma."""
    call = partial(tileway.vsa, grid=grid, topk=topk)
    return Peer(TRITON_WITHOUT_WGMMA, call, _triton_route_without_wgmma, _why_no_triton_on_hopper)


def _why_no_triton_on_hopper() -> str:
    device = default_device()
    if devices.chip_of(device).capability != (9, 0):
        return "it differs from tileway triton only on sm90"
    return sort_routes(VSA, device)[1].get("triton", "")


@contextmanager
def _triton_route_without_wgmma() -> Iterator[None]:
    with tileway.use_route(vsa="triton"), without_wgmma(_triton_kernels()):
        yield


def _triton_kernels() -> list[Any]:
    """Every Triton function of ours that is loaded, once those of `vsa` and its stages are."""
    for operation in (VSA, BLOCK_MEAN):
        operation.steps("triton", default_device())
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("tileway.kernels_triton.")]
    jit_function = import_module("triton").JITFunction
    return [x for module in modules for x in vars(module).values() if isinstance(x, jit_function)]


@contextmanager
def without_wgmma(kernels: Collection[Any]) -> Iterator[None]:
    """Inside the block these Triton kernels are compiled under `DISABLE_MMA_V3=1`. Outside it they are as before.

    Triton keys its cache on disk on that variable, but not the one that each kernel keeps in memory. So the kernels get
    empty caches for the while. Those then hold all that ran, and the block raises unless their PTX is free of wgmma.
    """
    with patch.dict(os.environ, DISABLE_MMA_V3="1"), ExitStack() as stack:
        for kernel in kernels:
            stack.enter_context(patch.object(kernel, "device_caches", defaultdict(kernel.create_binder)))
        yield
        caches = [cache for kernel in kernels for cache, *_ in kernel.device_caches.values()]
        ptx = "".join(compiled.asm["ptx"] for cache in caches for compiled in cache.values())
        if "wgmma.mma_async" in ptx or "mma.sync" not in ptx:
            raise RuntimeError("under DISABLE_MMA_V3=1, Triton did not compile the products to mma.sync")


def fastvideo_peers(grid: tuple[int, int, int], topk: int) -> list[Peer]:
    """FastVideo's video sparse attention on each of its two routes."""
    call = partial(_fastvideo_vsa, grid, topk)
    why_absent = partial(why_unusable, "fastvideo-kernel", "fastvideo_kernel.block_sparse_attn")
    return [
        Peer(FASTVIDEO_CUDA, call, partial(_fastvideo_route, triton=False), partial(why_absent, _lacks_cuda_kernels)),
        Peer(FASTVIDEO_TRITON, call, partial(_fastvideo_route, triton=True), why_absent),
    ]


def _fastvideo_vsa(grid: tuple[int, int, int], topk: int, q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
    """All that `tileway.vsa` replaces in FastVideo: tiling the four inputs, `video_sparse_attn`, and untiling."""
    sizes, tokens, slots, slot_of_token = _fastvideo_indices(grid, q.device)

    def tiled(x: Tensor) -> Tensor:
        buffer = x.new_zeros(x.shape[0], 64 * len(sizes), *x.shape[2:])
        buffer[:, slots] = x[:, tokens]
        return buffer.transpose(1, 2).contiguous()

    attend = import_module("fastvideo_kernel").video_sparse_attn
    out: Tensor = attend(tiled(q), tiled(k), tiled(v), sizes, sizes, topk, (4, 4, 4), compress_attn_weight=tiled(gate))
    return out.transpose(1, 2)[:, slot_of_token]


@cache  # FastVideo too makes these once, so they stay out of the timing.
def _fastvideo_indices(grid: tuple[int, int, int], device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tiles = tile_of_token(grid).to(device)
    sizes, tokens = tiles.bincount(), tiles.argsort(stable=True)
    slots = (torch.arange(64, device=device) < sizes[:, None]).flatten().nonzero().flatten()
    return sizes.int(), tokens, slots, slots[tokens.argsort()]


def _lacks_cuda_kernels(kernels: ModuleType) -> str:
    if not kernels._is_sm90():
        return "its kernels need an SM90 GPU"
    # Without this question, FastVideo would run its Triton kernels under the name of its CUDA ones.
    if None in kernels._get_sm90_ops():
        return "the extension of fastvideo-kernel does not load beside this torch"
    return ""


def _fastvideo_route(triton: bool) -> AbstractContextManager[object]:
    names = "FASTVIDEO_VSA_TRITON", "FASTVIDEO_KERNEL_VSA_FORCE_TRITON"
    return patch.dict(os.environ, dict.fromkeys(names, str(int(triton))))
