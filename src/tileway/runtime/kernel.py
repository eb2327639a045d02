"""Loading a cubin and launching its kernels.

A kernel takes structs by value, which Python mirrors as `ctypes.Structure`s. Its grid is one-dimensional, and its
block size is its launch bound unless the launcher lowers it.
"""

from __future__ import annotations

import ctypes
from ctypes import byref, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileway.runtime import driver, manifest
from tileway.runtime.manifest import CubinError

_MAX_THREADS, _MAX_DYNAMIC_SHARED = 0, 8  # CUfunction_attribute

LANES = 32  # of a warp
TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float8_e4m3fn: "fp8"}


@cache
def load(name: str, capability: tuple[int, int]) -> c_void_p:
    """The cubin for a chip, verified and loaded. It belongs to no context, so one serves every device."""
    entry = manifest.find(name, capability)
    if entry is None:
        raise manifest.unlisted(name)
    image, library = entry.read(), c_void_p()
    try:
        driver.call("cuInit", 0)
        with driver.outside_capture():
            driver.call("cuLibraryLoadData", byref(library), image, None, None, 0, None, None, 0)
    except (OSError, driver.DriverError) as error:
        raise CubinError(f"the driver cannot load {entry.path}: {error}") from error
    return library


class Kernel(NamedTuple):
    """One kernel, ready on one device."""

    function: c_void_p
    device: int
    threads: int
    shared: int
    param_sizes: tuple[int, ...]

    def launch(self, blocks: int, *params: ctypes.Structure | ctypes.Array[Any]) -> None:
        """Enqueue it on torch's current stream."""
        if tuple(map(ctypes.sizeof, params)) != self.param_sizes:
            raise CubinError("a cubin's parameters differ from its launcher's: build the kernels again")
        stream = c_void_p(torch._C._cuda_getCurrentRawStream(self.device))
        addresses = (c_void_p * len(params))(*map(ctypes.addressof, params))
        with driver.on_device(self.device):
            driver.call(
                "cuLaunchKernel", self.function, blocks, 1, 1, self.threads, 1, 1, self.shared, stream, addresses, None
            )

    def launch_threads(self, threads: int, params: ctypes.Structure) -> None:
        self.launch(-(-threads // self.threads), params)


@cache
def kernel(cubin: str, name: str, device: torch.device, *, params: int = 1, shared: int = 0) -> Kernel:
    """The kernel `name` of a cubin, which takes `params` structs and `shared` bytes of dynamic shared memory."""
    library = load(cubin, torch.cuda.get_device_capability(device))
    handle, function, threads = c_void_p(), c_void_p(), c_int()
    with driver.on_device(device.index), driver.outside_capture():
        driver.call("cuLibraryGetKernel", byref(handle), library, name.encode())
        driver.call("cuKernelGetFunction", byref(function), handle)
        driver.call("cuFuncGetAttribute", byref(threads), _MAX_THREADS, function)
        driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, shared)
        sizes = tuple(_param_size(function, index) for index in range(params))
    return Kernel(function, device.index, threads.value, shared, sizes)


def _param_size(function: c_void_p, index: int) -> int:
    size = c_size_t()
    driver.call("cuFuncGetParamInfo", function, c_size_t(index), byref(c_size_t()), byref(size))
    return size.value


@cache
def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def address(x: Tensor | None) -> int | None:
    return None if x is None else x.data_ptr()


class Rows(ctypes.Structure):
    """A `[batch, seq, heads, dim]` tensor whose last axis is dense. Mirrors `Rows` in rows.cuh."""

    _fields_ = (("data", c_void_p), ("batch", c_int64), ("token", c_int64), ("head", c_int64))

    @classmethod
    def of(cls, x: Tensor | None) -> Rows:
        return cls() if x is None else cls(x.data_ptr(), *x.stride()[:3])
