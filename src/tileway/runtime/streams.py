"""What the current stream asks of a call: to keep memory for a CUDA graph, or to stay in order with other threads."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Hashable
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple, TypeVar

import torch

from tileway.runtime import driver
from tileway.runtime.locks import Lock
from tileway.runtime.torch_compat import current_device, current_stream

Arguments = TypeVar("Arguments")
Result = TypeVar("Result")

PER_THREAD = 2  # The handle of each thread's own default stream.
_NO_DESTRUCTOR_SYNC = _MOVE = 1
_SEMAPHORE_BYTES = 32

_libc = ctypes.CDLL(None)
_libc.malloc.restype = c_void_p


class _Graph(NamedTuple):
    semaphore: c_void_p  # The driver posts it once the graph is destroyed and its last replay has ended.
    held: dict[Hashable, Any]


_graphs: dict[int, _Graph] = {}  # by the number of their capture
_lock = Lock()


def is_capturing(device: int) -> bool:
    """Whether this device's current stream is being captured into a CUDA graph."""
    if current_device() == device:
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def queue(device: int) -> Hashable:
    """A value that two calls share only if this device runs them in order: on one stream, and in one graph or none."""
    stream = current_stream(device)
    if stream and is_capturing(device):  # The legacy stream, whose handle is 0, cannot be captured.
        return stream, held_by_graph(device).setdefault("identity", object())
    return stream


def in_one_order(run: Callable[[Arguments], Result], device: int) -> Callable[[Arguments], Result]:
    """`run`, moved from the per-thread default stream to the legacy one, which waits for every thread's.

    All threads' streams have the same handle, and both our counters and torch's allocator take one handle for one
    stream. So two threads would otherwise share counters and scratch memory between kernels that run at once.
    """

    def ordered(arguments: Arguments) -> Result:
        if current_stream(device) != PER_THREAD or is_capturing(device):
            return run(arguments)
        with torch.cuda.stream(torch.cuda.default_stream(device)):
            return run(arguments)

    return ordered


def held_by_graph(device: int) -> dict[Hashable, Any]:
    """A dictionary that lives as long as the graph that this device's current stream is being captured into."""
    number, graph = c_uint64(), c_void_p()
    with _lock, driver.on_device(device):
        outputs = byref(c_int()), byref(number), byref(graph), None, None
        driver.call("cuStreamGetCaptureInfo_v2", c_void_p(current_stream(device)), *outputs)
        if number.value not in _graphs:
            release_finished_graphs()
            _graphs[number.value] = _Graph(_semaphore_for(graph), {})
        return _graphs[number.value].held


def _semaphore_for(graph: c_void_p) -> c_void_p:
    # The driver calls the destructor from a thread of its own, possibly after Python has shut down. So the destructor
    # is a C function, and its argument is memory that Python does not own.
    semaphore, owner = c_void_p(_libc.malloc(c_size_t(_SEMAPHORE_BYTES))), c_void_p()
    _libc.sem_init(semaphore, 0, 0)
    driver.call("cuUserObjectCreate", byref(owner), semaphore, _libc.sem_post, 1, _NO_DESTRUCTOR_SYNC)
    driver.call("cuGraphRetainUserObject", graph, owner, 1, _MOVE)
    return semaphore


def release_finished_graphs() -> None:
    """Lets go of what was held for the graphs that have been destroyed."""
    with _lock:
        for number, graph in list(_graphs.items()):
            if _libc.sem_trywait(graph.semaphore) == 0:
                del _graphs[number]
                _libc.free(graph.semaphore)
