"""The launcher of every cubin: a launch is prepared once, and repeated with the few values that change.

    launch = Launch(kernel, blocks, x=rows(x), out=PER_CALL, heads=heads)
    launch(x.data_ptr(), out.data_ptr())

The keywords are the members of the kernel's `Params`, and the names of its other parameters. The manifest holds their
layout, so Python mirrors no struct.
"""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Iterator
from ctypes import POINTER, Structure, byref, c_int, c_int64, c_uint32, c_void_p
from itertools import accumulate
from operator import itemgetter
from threading import get_ident
from typing import Any

import torch
from torch import Tensor

from tileway.runtime import driver, tables
from tileway.runtime.kernel import Kernel
from tileway.runtime.manifest import Field, Parameters
from tileway.runtime.torch_compat import current_device, current_stream

PER_CALL = object()
"""Stands for a field whose value comes with each call. For a struct, it stands for each of its fields."""

_NO_CONTEXT = 201
_PROGRAMMATIC_STREAM_SERIALIZATION = 6  # CUlaunchAttributeID
_SCALAR_TYPES = (torch.int32, torch.int64, torch.float32, torch.bfloat16, torch.float16, torch.float64)


def rows(x: Tensor | None) -> tuple[object, ...]:
    """A `Rows` (rows.cuh) with the strides of `x`. Its address comes with each call, and is 0 for an absent tensor."""
    return PER_CALL, *((0, 0, 0) if x is None else x.stride()[:3])


def scalars(x: Tensor | None) -> tuple[int, int]:
    """The `Scalars` (scalars.cuh) that reads `x` along its last axis."""
    return (0, 0) if x is None else (x.stride(-1) if x.dim() else 0, _SCALAR_TYPES.index(x.dtype))


def divisor(value: int) -> tuple[int, int, int]:
    """The `Divisor` (indices.cuh) that divides by `value`."""
    shift = 31 + (value - 1).bit_length()
    return value, -(-(1 << shift) // value), shift


def addresses(*tensors: Tensor | None) -> list[int]:
    return [0 if x is None else x.data_ptr() for x in tensors]


class _Attribute(Structure):
    _fields_ = (("id", c_int64), ("value", c_int * 16))


class _Config(Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        ("shared", c_uint32),
        ("stream", c_void_p),
        ("attributes", POINTER(_Attribute)),
        ("attribute_count", c_uint32),
    )


_PDL = ctypes.pointer(_Attribute(_PROGRAMMATIC_STREAM_SERIALIZATION, (1,)))


class Launch:
    """A launch of a one-dimensional grid on torch's current stream.

    Every field must be given, as a number, None for zeros, `PER_CALL`, or an index table, which the launch keeps
    alive. A struct or an array is a dictionary, or a tuple of its fields. A call takes the `PER_CALL` values in the
    order in which they were written.
    """

    def __init__(self, kernel: Kernel, blocks: int, /, **fields: object) -> None:
        values = dict(_assigned(kernel.parameters, "", fields))
        if missing := kernel.parameters.fields.keys() - values.keys():
            raise TypeError(f"the kernel's {', '.join(sorted(missing))} must be given")
        self._kernel, self._blocks = kernel, blocks
        self._tables = [value for value in values.values() if isinstance(value, Tensor)]
        self._fixed, self._in_order, self._pack_into = _packer(kernel.parameters, values)
        self._states: dict[tuple[int, int], tuple[Any, ...]] = {}
        self._device, self._launch = kernel.device, driver.library().cuLaunchKernelEx

    def __call__(self, *values: object) -> None:
        device = self._device
        stream = current_stream(device)
        buffer, arguments = self._states.get((stream, get_ident())) or self._new_state(stream)
        if stream and self._tables:  # The legacy stream, whose handle is 0, cannot be captured.
            tables.keep_for_graph(device, self._tables)
        self._pack_into(buffer, 0, *self._in_order(self._fixed + values))
        code = self._launch(*arguments) if current_device() == device else _NO_CONTEXT
        if code == _NO_CONTEXT:  # A new thread has none.
            with driver.on_device(device):
                code = self._launch(*arguments)
        if code:
            raise driver.DriverError("cuLaunchKernelEx", code)

    def _new_state(self, stream: int) -> tuple[Any, ...]:
        """This thread's buffer for the parameters, and the driver's arguments that launch from it on this stream."""
        kernel, sizes = self._kernel, self._kernel.parameters.sizes
        config = _Config((self._blocks, 1, 1), (kernel.threads, 1, 1), kernel.shared, stream, _PDL, kernel.pdl)
        buffer = ctypes.create_string_buffer(sum(sizes))
        pointers = (c_void_p * len(sizes))(*accumulate(sizes[:-1], initial=ctypes.addressof(buffer)))
        arguments = byref(config), kernel.function, byref(pointers), None
        return self._states.setdefault((stream, get_ident()), (memoryview(buffer), arguments))


def _assigned(parameters: Parameters, prefix: str, given: dict[str, object]) -> Iterator[tuple[str, object]]:
    """Each field's full name with its value, in the order of writing."""
    for key, value in given.items():
        name = prefix + key
        if isinstance(value, dict):
            yield from _assigned(parameters, f"{name}.", value)
        elif (inside := parameters.inside.get(name)) is None:
            raise TypeError(f"the kernel has no parameter {name}")
        elif value is None or value is PER_CALL:
            yield from ((field, value) for field in inside)
        else:
            yield from zip(inside, _flat(value), strict=True)


def _flat(value: object) -> list[object]:
    return [each for part in value for each in _flat(part)] if isinstance(value, (tuple, list)) else [value]


def _packer(parameters: Parameters, values: dict[str, object]) -> tuple[tuple[bytes, ...], Any, Any]:
    """How a call's parameters become bytes in one step.

    The fixed bytes lie in runs around the per-call fields. This gives the runs, a function that puts the runs and a
    call's values into the order of memory, and one that packs them.
    """
    image = bytearray(sum(parameters.sizes))
    per_call: list[Field] = []
    for name, value in values.items():
        field = parameters.fields[name]
        if value is PER_CALL:
            per_call.append(field)
        elif value is not None:
            struct.pack_into(field.code, image, field.offset, value.data_ptr() if isinstance(value, Tensor) else value)

    runs, codes, order, end = list[bytes](), list[str](), list[int](), 0
    for index, field in sorted(enumerate(per_call), key=itemgetter(1)):
        if field.offset > end:
            order.append(len(runs))
            runs.append(bytes(image[end : field.offset]))
            codes.append(f"{field.offset - end}s")
        order.append(index - len(per_call))  # A call's values come after the runs, so they count from the end.
        codes.append(field.code)
        end = field.offset + struct.calcsize(field.code)
    order.append(len(runs))
    runs.append(bytes(image[end:]))
    codes.append(f"{len(image) - end}s")
    return tuple(runs), itemgetter(*order), struct.Struct(f"={''.join(codes)}").pack_into
