"""A stand-in for libcuda, which lets the `cubin` routes' host code run on CPU tensors, for any chip and driver.

It loads the real cubins and records each launch. No kernel runs, so results hold whatever was in their memory.
"""

import ctypes
import struct
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from tileway.ops import plans
from tileway.routing import devices, selector
from tileway.runtime import counters, driver, kernel, launch, manifest

INVALID_VALUE, NO_CONTEXT, NO_BINARY_FOR_GPU, NOT_FOUND = 1, 201, 209, 500
MAX_THREADS, PARAMETER = 0x05, 0x17  # attributes in a cubin's .nv.info sections
COUNTERS = 1 << 40


class Launch(NamedTuple):
    kernel: str
    blocks: int
    threads: int
    shared: int
    pdl: bool
    params: bytes


def capability_of(image):
    """The chip that a cubin was compiled for, from its ELF header. Version 8 of CUDA's ABI moved it by one byte."""
    return divmod(image[48 if image[8] < 8 else 49], 10)


def kernels_of(image):
    """Each kernel's chip, its block size and the sizes of its parameters, from the cubin's ELF sections."""
    (table,), (count, names) = struct.unpack_from("<Q", image, 40), struct.unpack_from("<HH", image, 60)
    sections = [struct.unpack_from("<I20xQQ", image, table + 64 * index) for index in range(count)]
    kernels = {}
    for name_at, start, size in sections:
        name = image[sections[names][1] + name_at :].partition(b"\0")[0].decode()
        if name.startswith(".nv.info."):
            found, at = SimpleNamespace(name=name.removeprefix(".nv.info."), sizes=[]), start
            while at < start + size:
                form, attribute, value = struct.unpack_from("<BBH", image, at)
                if attribute == MAX_THREADS:
                    (found.threads,) = struct.unpack_from("<I", image, at + 4)
                elif attribute == PARAMETER:  # The last parameter comes first.
                    found.sizes.insert(0, struct.unpack_from("<I", image, at + 12)[0] >> 18)
                at += 4 + (value if form == 4 else 0)
            found.capability = capability_of(image)
            kernels[found.name] = found
    return kernels


class FakeDriver:
    """Its methods have the names and arguments of the driver's functions. Each returns None, which means success."""

    def __init__(self, capability, version):
        self.capability, self.version = capability, version
        self.launches, self.handles = [], [None]
        self.contexts = []  # the stack of current contexts, as their devices' indices
        self.loaded = []  # each kernel that was asked for in a context, with that context's device

    def _hand_out(self, reference, thing):
        reference._obj.value = len(self.handles)
        self.handles.append(thing)

    def cuGetErrorString(self, _code, text):
        text._obj.value = b"the fake driver refuses"

    def cuDriverGetVersion(self, version):
        version._obj.value = self.version

    def cuInit(self, _flags):
        pass

    def cuThreadExchangeStreamCaptureMode(self, _mode):
        pass

    def cuDevicePrimaryCtxRetain(self, context, device):
        self._hand_out(context, device)

    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(self.handles[context.value])

    def cuCtxPopCurrent_v2(self, _context):
        self.contexts.pop()

    def cuLibraryLoadData(self, library, image, *_):
        self._hand_out(library, kernels_of(image))

    def cuLibraryGetKernel(self, handle, library, name):
        found = self.handles[library.value].get(name.decode())
        return self._hand_out(handle, found) if found else NOT_FOUND

    def cuKernelGetFunction(self, function, handle):
        """Loading is lazy, so it is here that code for another chip is refused."""
        found = self.handles[handle.value]
        if not self.contexts:
            return NO_CONTEXT
        if found.capability[0] != self.capability[0] or found.capability > self.capability:
            return NO_BINARY_FOR_GPU
        function._obj.value = handle.value
        return self.loaded.append((found.name, self.contexts[-1]))

    def cuFuncGetAttribute(self, value, _attribute, function):
        value._obj.value = self.handles[function.value].threads

    def cuFuncSetAttribute(self, function, _attribute, value):
        self.handles[function.value].most_shared = value

    def cuTensorMapEncodeTiled(self, to, _type, rank, base, sizes, strides, box, *_):
        fields = struct.pack(f"<Q{rank}I{rank}Q{rank}I", base.value, *sizes, *strides, *box)
        ctypes.memmove(to, fields, len(fields))

    def cuLaunchKernelEx(self, config, function, parameters, _extra):
        found, config, parameters = self.handles[function.value], config._obj, parameters._obj
        blocks, threads, shared = config.grid[0], config.block[0], config.shared
        if blocks < 1 or threads > found.threads or shared > found.most_shared or len(parameters) != len(found.sizes):
            return INVALID_VALUE
        params = b"".join(map(ctypes.string_at, parameters, found.sizes))
        return self.launches.append(Launch(found.name, blocks, threads, shared, config.attribute_count > 0, params))


@contextmanager
def fake_gpu(capability=(9, 0), version=13000, multiprocessors=132):
    """Meanwhile, CPU tensors count as being on this chip. Yields the driver."""
    fake, chip = FakeDriver(capability, version), devices.Chip("sm{}{}".format(*capability), capability)
    properties = SimpleNamespace(multi_processor_count=multiprocessors, L2_cache_size=50 << 20)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(driver, "library", lambda: fake)
        patch.setattr(devices, "chip_of", lambda _: chip)
        patch.setattr(plans, "checks_values", lambda _: False)
        patch.setattr(counters, "address", lambda *_: COUNTERS)
        patch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        patch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        patch.setattr(launch, "current_stream", lambda _: 0)
        patch.setattr(launch, "current_device", lambda: None)  # as a CPU tensor's index is
        _forget_the_machine()
        try:
            yield fake
        finally:
            _forget_the_machine()


def fields_of(launch, cubin):
    """The values of a recorded launch's parameters, by name."""
    fields = manifest.parameters(cubin).fields
    return {name: struct.unpack_from(code, launch.params, offset)[0] for name, (offset, code) in fields.items()}


def _forget_the_machine():
    selector.reset()
    plans.forget()
    for cached in (kernel.load, kernel.kernel, kernel.multiprocessors, driver._primary_context):
        cached.cache_clear()
