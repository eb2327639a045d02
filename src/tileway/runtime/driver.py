"""The CUDA driver API through ctypes. Only functions of CUDA 12.0 may be called, so that driver 525 has them all."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache

_RELAXED_CAPTURE = 2


class DriverError(RuntimeError):
    def __init__(self, function: str, code: int) -> None:
        text = c_char_p()
        library().cuGetErrorString(code, byref(text))
        super().__init__(f"{function} failed with CUDA error {code}: {(text.value or b'unknown error').decode()}")
        self.code = code


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call(function: str, *args: object) -> None:
    """Call a driver function. Pointers and 64-bit integers must be ctypes values, since a bare int is 32 bits."""
    if code := getattr(library(), function)(*args):
        raise DriverError(function, code)


def cuda_version() -> tuple[int, int] | None:
    """The newest CUDA version that the driver supports, or None with no driver. Starts no context."""
    version = c_int()
    try:
        call("cuDriverGetVersion", byref(version))
    except (OSError, DriverError):
        return None
    return version.value // 1000, version.value % 1000 // 10


@cache
def _primary_context(index: int) -> c_void_p:
    context = c_void_p()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", byref(context), index)
    return context


class on_device:  # noqa: N801  # used like a function; a generator would cost a microsecond a launch
    """Make a device current for driver calls. A new thread has no context, and torch's device may be another."""

    __slots__ = ("_context",)

    def __init__(self, index: int) -> None:
        self._context = _primary_context(index)

    def __enter__(self) -> None:
        call("cuCtxPushCurrent_v2", self._context)

    def __exit__(self, *_: object) -> None:
        call("cuCtxPopCurrent_v2", byref(c_void_p()))


@contextmanager
def outside_capture() -> Iterator[None]:
    """Allow one-time set-up, such as an allocation, while a CUDA graph is being captured."""
    mode = c_int(_RELAXED_CAPTURE)
    call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", byref(mode))
