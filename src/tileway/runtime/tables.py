"""The one cache of index tables: small, read-only, built on the host and kept on each device.

They live outside torch's allocator. A table that was first needed during a graph capture would otherwise belong to
that graph's pool, and one made on one stream would not be ordered before its use on another.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from ctypes import byref, c_size_t, c_uint64, c_void_p
from itertools import accumulate
from typing import Any, TypeVar

import torch
from torch import Tensor

from tileway.runtime import driver, streams
from tileway.runtime.locks import Lock

Key = TypeVar("Key", bound=Hashable)
Tables = TypeVar("Tables", bound=tuple[Any, ...])

# Freeing waits for the GPU, so it is rare: past either limit, the older half goes. A layout takes at most four
# entries, and 75,600 tokens take about 1 MB.
KEPT, KEPT_BYTES = 4096, 1 << 29
_ALIGNMENT = 64  # elements
_NON_BLOCKING, _OUT_OF_MEMORY = 1, 2

_cache: OrderedDict[Hashable, Any] = OrderedDict()
_lock = Lock()

after_eviction: list[Callable[[], None]] = []
"""Whoever keeps tables between calls adds a function that lets go of them, so that the limits hold."""


def on_device(device: torch.device, build: Callable[[Key], Tables], key: Key) -> Tables:
    """The named tuple `build(key)`, with its int32 CPU tensors on `device` and ready for any stream.

    The caller's stream is never waited for.
    """
    name = device, build, key
    with _lock:
        tables: Tables | None = _cache.pop(name, None)
        if tables is None:
            _make_room()
            tables = _moved(build(key), device) if device.type == "cuda" else build(key)
        _cache[name] = tables
    if device.type == "cuda":
        keep_for_graph(device.index, tables)
    return tables


def keep_for_graph(device: int, tables: object) -> None:
    """During a capture, keeps `tables` alive for as long as the graph, which holds their addresses."""
    if streams.is_capturing(device):
        streams.held_by_graph(device)[id(tables)] = tables


def _tensors(tables: tuple[Any, ...]) -> list[Tensor]:
    return [each for each in tables if isinstance(each, Tensor)]


def _make_room() -> None:
    streams.release_finished_graphs()
    if len(_cache) >= KEPT or sum(x.nbytes for tables in _cache.values() for x in _tensors(tables)) > KEPT_BYTES:
        for _ in range((len(_cache) + 1) // 2):
            _cache.popitem(last=False)
        for let_go in after_eviction:
            let_go()


def _moved(tables: Tables, device: torch.device) -> Tables:
    copies = iter(upload(_tensors(tables), device))
    return tuple.__new__(type(tables), [next(copies) if isinstance(each, Tensor) else each for each in tables])


class _Allocation:
    """Device memory for int32 elements that torch can wrap, freed with the last tensor that uses it."""

    def __init__(self, elements: int, device: int) -> None:
        self.address, size = c_uint64(), c_size_t(4 * elements)
        try:
            driver.call("cuMemAlloc_v2", byref(self.address), size)
        except driver.DriverError as error:
            if error.code != _OUT_OF_MEMORY:
                raise
            torch.cuda.empty_cache()
            if driver.library().cuMemAlloc_v2(byref(self.address), size):
                raise torch.OutOfMemoryError(f"no room for an index table of {size.value} bytes") from error
        weakref.finalize(self, _free, self.address, device).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (elements,),
            "typestr": "<i4",
            "data": (self.address.value, False),
            "version": 2,
        }


def _free(address: c_uint64, device: int) -> None:
    with suppress(driver.DriverError), driver.on_device(device), driver.outside_capture():
        driver.call("cuMemFree_v2", address)  # This waits for the kernels that may still read it.


def upload(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copies of int32 CPU tensors in one allocation, complete on return, also during a graph capture."""
    tensors, stream = [x.contiguous() for x in tensors], c_void_p()
    *starts, end = accumulate((x.numel() + -x.numel() % _ALIGNMENT for x in tensors), initial=0)
    with torch.cuda.device(device), driver.on_device(device.index), driver.outside_capture():
        memory = torch.as_tensor(_Allocation(end, device.index), device=device)
        copies = [memory[at : at + x.numel()].view(x.shape) for at, x in zip(starts, tensors, strict=True)]
        driver.call("cuStreamCreate", byref(stream), _NON_BLOCKING)
        try:
            for copy, x in zip(copies, tensors, strict=True):
                addresses = c_uint64(copy.data_ptr()), c_void_p(x.data_ptr())
                driver.call("cuMemcpyHtoDAsync_v2", *addresses, c_size_t(x.nbytes), stream)
            driver.call("cuStreamSynchronize", stream)
        finally:
            driver.call("cuStreamDestroy_v2", stream)
        return copies
