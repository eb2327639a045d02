"""What the benchmarks of this family are timed against."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib import import_module

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tileway.measure.accuracy import Deviation
from tileway.measure.cases import Contender
from tileway.ops.vsa.plain import tile_of_token

FASTVIDEO_CUDA = "FastVideo CUDA"
FASTVIDEO_TRITON = "FastVideo Triton"


def dense_attention(device: torch.device) -> Contender:
    """`scaled_dot_product_attention` over all tokens, on cuDNN where that runs: it is the fastest on Hopper."""
    if device.type == "cuda" and _cudnn_runs(device):
        cudnn = partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION)
        return Contender("dense cuDNN", _dense, setting=cudnn, oblivious=True)
    return Contender("dense SDPA", _dense, oblivious=True)


def _dense(q: Tensor, k: Tensor, v: Tensor, **_: Tensor) -> Tensor:
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)


def _cudnn_runs(device: torch.device) -> bool:
    x = torch.zeros(1, 128, 1, 128, dtype=torch.bfloat16, device=device)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            _dense(x, x, x)
        except RuntimeError:
            return False
    return True


def fastvideo_layers(
    grid: Sequence[int], topk: int, check: Callable[[Tensor], Deviation], device: torch.device
) -> list[Contender]:
    """FastVideo's attention layer on each of its two routes."""
    layer = _FastVideoLayer(grid, topk, device)
    return [
        Contender(name, layer, check, partial(_fastvideo_route, triton), absent=_why_absent(triton))
        for name, triton in ((FASTVIDEO_CUDA, False), (FASTVIDEO_TRITON, True))
    ]


class _FastVideoLayer:
    """All that `tileway.vsa` replaces in FastVideo: tiling the four inputs, `video_sparse_attn`, and untiling.

    It moves the data in the same steps as FastVideo does, and its indices too are made once, outside the timing.
    """

    def __init__(self, grid: Sequence[int], topk: int, device: torch.device) -> None:
        tiles = tile_of_token(grid).to(device)
        sizes = tiles.bincount()
        real = torch.arange(64, device=device) < sizes[:, None]
        self.topk = topk
        self.sizes = sizes.int()
        self.tokens = tiles.argsort(stable=True)
        self.slots = real.flatten().nonzero().flatten()
        self.slot_of_token = self.slots[self.tokens.argsort()]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor) -> Tensor:
        attend = import_module("fastvideo_kernel").video_sparse_attn
        q, k, v, gate = (self._tiled(x) for x in (q, k, v, gate))
        out: Tensor = attend(q, k, v, self.sizes, self.sizes, self.topk, (4, 4, 4), compress_attn_weight=gate)
        return out.transpose(1, 2)[:, self.slot_of_token]

    def _tiled(self, x: Tensor) -> Tensor:
        buffer = x.new_zeros(x.shape[0], 64 * len(self.sizes), *x.shape[2:])
        buffer[:, self.slots] = x[:, self.tokens]
        return buffer.transpose(1, 2).contiguous()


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
