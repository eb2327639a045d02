"""Loading a cubin, and finding its kernels on a device."""

from __future__ import annotations

from ctypes import byref, c_int, c_void_p
from functools import cache
from typing import NamedTuple

import torch

from tileway.runtime import driver, manifest
from tileway.runtime.manifest import CubinError, Parameters

_MAX_THREADS, _MAX_DYNAMIC_SHARED = 0, 8  # CUfunction_attribute
_PDL_CHIP, _PDL_CUDA = (9, 0), (12, 3)  # An older driver cannot capture a programmatic dependent launch in a graph.

LANES = 32  # of a warp
TYPE_NAMES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.float8_e4m3fn: "fp8"}


class Cubin(NamedTuple):
    library: c_void_p
    parameters: Parameters


class Kernel(NamedTuple):
    """One kernel, ready on one device. A launcher may lower `threads` and `shared`."""

    function: c_void_p
    parameters: Parameters
    device: int
    threads: int  # its launch bound
    shared: int  # bytes of dynamic shared memory
    pdl: bool  # whether its launch may overlap the end of the kernel before it

    def blocks(self, threads: int) -> int:
        """How many blocks hold so many threads."""
        return -(-threads // self.threads)


@cache
def load(name: str, capability: tuple[int, int]) -> Cubin:
    """The cubin for a chip, verified and loaded. It belongs to no context, so one serves every device."""
    entry = manifest.find(name, capability)
    if entry is None:
        raise manifest.unlisted(name)
    image, parameters, library = entry.read(), manifest.parameters(name), c_void_p()
    try:
        driver.call("cuInit", 0)
        with driver.outside_capture():
            driver.call("cuLibraryLoadData", byref(library), image, None, None, 0, None, None, 0)
    except (OSError, driver.DriverError) as error:
        raise CubinError(f"the driver cannot load {entry.path}: {error}") from error
    return Cubin(library, parameters)


def probe(cubin: str, device: torch.device) -> None:
    """Raises `CubinError` unless the device can run a cubin.

    Loading is lazy: the driver judges the code only when one of its kernels is asked for in a device's context.
    """
    capability = torch.cuda.get_device_capability(device)
    library, name = load(cubin, capability).library, manifest.kernels(cubin)[0]
    try:
        with driver.on_device(device.index), driver.outside_capture():
            _function(library, name)
    except driver.DriverError as error:
        raise CubinError(f"the driver cannot load {cubin} on sm{capability[0]}{capability[1]}: {error}") from error


@cache
def kernel(cubin: str, name: str, device: torch.device, *, shared: int = 0, pdl: bool = False) -> Kernel:
    """The kernel `name` of a cubin.

    With `pdl`, the kernel executes `griddepcontrol.wait` before it touches memory, and gets a programmatic dependent
    launch where the chip and the driver have one.
    """
    capability = torch.cuda.get_device_capability(device)
    library, parameters = load(cubin, capability)
    threads = c_int()
    with driver.on_device(device.index), driver.outside_capture():
        function = _function(library, name)
        driver.call("cuFuncGetAttribute", byref(threads), _MAX_THREADS, function)
        driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, shared)
    has_pdl = capability >= _PDL_CHIP and (driver.cuda_version() or (0, 0)) >= _PDL_CUDA
    return Kernel(function, parameters, device.index, threads.value, shared, pdl and has_pdl)


@cache
def multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _function(library: c_void_p, name: str) -> c_void_p:
    """A kernel's function in the current context."""
    handle, function = c_void_p(), c_void_p()
    driver.call("cuLibraryGetKernel", byref(handle), library, name.encode())
    driver.call("cuKernelGetFunction", byref(function), handle)
    return function
