"""Launches that are prepared once and repeated with new addresses, for kernels that last microseconds.

ordering.cuh is the device's side.
"""

from __future__ import annotations

import ctypes
import struct
from ctypes import POINTER, Structure, byref, c_char_p, c_int, c_int64, c_uint32, c_void_p
from typing import Any

import torch
from torch import Tensor

from tileway.runtime import driver
from tileway.runtime.kernel import Kernel
from tileway.runtime.manifest import CubinError

_NO_CONTEXT = 201
_OVERLAPS_PREVIOUS = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_TYPES = (torch.int32, torch.int64, torch.float32, torch.bfloat16, torch.float16, torch.float64)


class Divisor(Structure):
    """Mirrors `Divisor` in indices.cuh."""

    _fields_ = (("value", c_uint32), ("factor", c_uint32), ("shift", c_uint32))

    @classmethod
    def of(cls, value: int) -> Divisor:
        shift = 31 + (value - 1).bit_length()
        return cls(value, -(-(1 << shift) // value), shift)


class Scalars(Structure):
    """Mirrors `Scalars` in scalars.cuh."""

    _fields_ = (("stride", c_int64), ("type", c_int))

    @classmethod
    def of(cls, x: Tensor | None) -> Scalars:
        """Along its last axis."""
        return cls() if x is None else cls(x.stride(-1) if x.dim() else 0, _TYPES.index(x.dtype))


class Strides(Structure):
    """Mirrors `Strides` in rows.cuh."""

    _fields_ = (("batch", c_int64), ("token", c_int64), ("head", c_int64))

    @classmethod
    def of(cls, x: Tensor) -> Strides:
        return cls(*x.stride()[:3])


class _Attribute(Structure):
    _fields_ = (("id", c_int64), ("value", c_int * 16))


class _Config(Structure):
    _fields_ = (
        *(("grid", c_uint32 * 3), ("block", c_uint32 * 3), ("shared", c_uint32), ("stream", c_void_p)),
        *(("attributes", POINTER(_Attribute)), ("attribute_count", c_uint32)),
    )


class Replay:
    """A launch of a kernel whose one parameter is `pointers` addresses followed by the fields of `rest`.

    The kernel must call `follow_previous_kernel`. `shared` is at most what `kernel` was loaded with.
    """

    def __init__(self, kernel: Kernel, blocks: int, pointers: int, rest: Structure, shared: int = 0) -> None:
        if kernel.param_sizes != (8 * pointers + ctypes.sizeof(rest),):
            raise CubinError("a cubin's parameters differ from its launcher's: build the kernels again")
        overlaps = torch.cuda.get_device_capability(kernel.device) >= (9, 0)
        attribute = ctypes.pointer(_Attribute(_OVERLAPS_PREVIOUS, (1,)))
        self._fields = (blocks, 1, 1), (kernel.threads, 1, 1), shared, attribute, overlaps
        self._function, self._device = kernel.function, kernel.device
        self._pack, self._rest = struct.Struct(f"{pointers}Q").pack, bytes(rest)
        self._configs: dict[int, Any] = {}
        self._launch = driver.library().cuLaunchKernelEx

    def __call__(self, *addresses: int) -> None:
        """Enqueue it on torch's current stream. An absent tensor's address is 0."""
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        if (config := self._configs.get(stream)) is None:
            config = self._configs[stream] = byref(_Config(*self._fields[:3], stream, *self._fields[3:]))
        params = byref(c_char_p(self._pack(*addresses) + self._rest))
        is_current = torch._C._cuda_getDevice() == self._device
        code = self._launch(config, self._function, params, None) if is_current else _NO_CONTEXT
        if code == _NO_CONTEXT:  # as in a new thread
            with driver.on_device(self._device):
                code = self._launch(config, self._function, params, None)
        if code:
            raise driver.DriverError("cuLaunchKernelEx", code)
