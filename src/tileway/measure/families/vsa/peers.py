"""What the benchmarks of this family are timed against."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module

import torch
from torch import Tensor

import tileway
from tileway.measure.cases import Peer
from tileway.measure.families.vsa.oracle import tile_of_token

FASTVIDEO_CUDA = "FastVideo CUDA"
FASTVIDEO_TRITON = "FastVideo Triton"


def ten_videos(grid: tuple[int, int, int], topk: int, values: str) -> Peer:
    """The same tokens as a batch of ten videos, which shows what length alone costs. Its time follows `values`."""
    call = partial(tileway.vsa, grid=(grid[0] // 10, *grid[1:]), topk=topk)
    return Peer(f"ten {values} clips", call, yardstick=True, arrange=_in_ten)


def _in_ten(**inputs: Tensor) -> dict[str, Tensor]:
    return {name: x.view(10, -1, *x.shape[2:]) for name, x in inputs.items()}


def fastvideo_peers(grid: tuple[int, int, int], topk: int) -> list[Peer]:
    """FastVideo's video sparse attention on each of its two routes."""
    call = partial(_fastvideo_vsa, grid, topk)
    return [
        Peer(name, call, partial(_fastvideo_route, triton), partial(_why_absent, triton))
        for name, triton in ((FASTVIDEO_CUDA, False), (FASTVIDEO_TRITON, True))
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


def _why_absent(triton: bool) -> str:
    try:
        kernels = import_module("fastvideo_kernel.block_sparse_attn")
        if triton:
            return ""
        if not kernels._is_sm90():
            return "its kernels need an SM90 GPU"
        # Without this question, FastVideo would run its Triton kernels under the name of its CUDA ones.
        if None in kernels._get_sm90_ops():
            return "the extension of fastvideo-kernel does not load beside this torch"
    except Exception as error:  # noqa: BLE001 (another package's import can fail in any way)
        return f"fastvideo-kernel cannot be used: {error}"
    return ""


@contextmanager
def _fastvideo_route(triton: bool) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in ("FASTVIDEO_VSA_TRITON", "FASTVIDEO_KERNEL_VSA_FORCE_TRITON")}
    os.environ.update(dict.fromkeys(before, str(int(triton))))
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
