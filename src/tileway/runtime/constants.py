"""Small read-only index tables, built on the host and kept on each device.

They live outside torch's allocator. A table that was first needed during a graph capture would otherwise belong to
that graph's pool, and one made on one stream would not be ordered before its use on another.
"""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from ctypes import byref, c_size_t, c_uint64, c_void_p
from typing import TypeVar

import torch
from torch import Tensor

from tileway.runtime import driver

Key = TypeVar("Key", bound=Hashable)
Tables = tuple[Tensor, ...]

# Freeing waits for the GPU, so it is rare: past either limit, the older half goes. 75,600 tokens take about 1 MB.
KEPT, KEPT_BYTES = 4096, 1 << 29
_NON_BLOCKING, _OUT_OF_MEMORY = 1, 2

_recent: OrderedDict[Hashable, Tables] = OrderedDict()
_captured: dict[Hashable, Tables] = {}  # a graph holds their addresses, so they stay for good
_lock = threading.RLock()


def on_device(device: torch.device, build: Callable[[Key], Sequence[Tensor]], key: Key) -> Tables:
    """The int32 CPU tensors `build(key)` on `device`, ready for any stream. The caller's stream is never waited for."""
    name = device, build, key
    with _lock:
        tables = _captured.get(name) or _recent.pop(name, None)
        if tables is None:
            _make_room()
            tables = tuple(upload(table, device) if device.type == "cuda" else table for table in build(key))
        if device.type == "cuda" and _is_capturing(device):
            _captured[name] = tables
        else:
            _recent[name] = tables
    return tables


def _make_room() -> None:
    if len(_recent) >= KEPT or sum(table.nbytes for tables in _recent.values() for table in tables) > KEPT_BYTES:
        for _ in range((len(_recent) + 1) // 2):
            _recent.popitem(last=False)


def _is_capturing(device: torch.device) -> bool:
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


class _Allocation:
    """Device memory that torch can wrap, freed with the last tensor that uses it."""

    def __init__(self, like: Tensor, device: int) -> None:
        self.address = c_uint64()
        try:
            driver.call("cuMemAlloc_v2", byref(self.address), c_size_t(like.nbytes))
        except driver.DriverError as error:
            if error.code != _OUT_OF_MEMORY:
                raise
            torch.cuda.empty_cache()
            if driver.library().cuMemAlloc_v2(byref(self.address), c_size_t(like.nbytes)):
                raise torch.OutOfMemoryError(f"no room for an index table of {like.nbytes} bytes") from error
        weakref.finalize(self, _free, self.address, device).atexit = False
        self.__cuda_array_interface__ = {
            "shape": tuple(like.shape),
            "typestr": "<i4",
            "data": (self.address.value, False),
            "version": 2,
        }


def _free(address: c_uint64, device: int) -> None:
    with suppress(driver.DriverError), driver.on_device(device), driver.outside_capture():
        driver.call("cuMemFree_v2", address)  # waits for the kernels that may still read it


def upload(table: Tensor, device: torch.device) -> Tensor:
    """A copy of an int32 CPU tensor, complete on return, also during a graph capture."""
    table, stream = table.contiguous(), c_void_p()
    with torch.cuda.device(device), driver.on_device(device.index), driver.outside_capture():
        memory = _Allocation(table, device.index)
        driver.call("cuStreamCreate", byref(stream), _NON_BLOCKING)
        try:
            source = c_void_p(table.data_ptr())
            driver.call("cuMemcpyHtoDAsync_v2", memory.address, source, c_size_t(table.nbytes), stream)
            driver.call("cuStreamSynchronize", stream)
        finally:
            driver.call("cuStreamDestroy_v2", stream)
        return torch.as_tensor(memory, device=device)
