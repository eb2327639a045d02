"""Compiles a small Triton kernel for Hopper, on any machine. It replaces Triton's driver, so it is for a child."""

import os
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from tileway.measure.families.vsa.peers import without_wgmma


def square(x):
    places = x + tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    tile = tl.load(places)
    tl.store(places, tl.dot(tile, tile))


def wgmma_in_turn(contenders):
    """Whether each contender in turn gets one and the same kernel with wgmma, or else its error."""
    hopper = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(hopper)
    kernel = triton.jit(square)
    return [_has_wgmma(kernel) if each == "ordinary" else _as_peer(kernel, each) for each in contenders]


def _has_wgmma(kernel):
    return "wgmma.mma_async" in kernel.warmup(torch.bfloat16, grid=(1,)).asm["ptx"]


def _as_peer(kernel, contender):
    try:
        with without_wgmma([kernel]):
            if contender == "peer whose variable is ignored":
                del os.environ["DISABLE_MMA_V3"]
            return None if contender == "peer that launches nothing" else _has_wgmma(kernel)
    except RuntimeError as error:
        return str(error)
