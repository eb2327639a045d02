"""Counters in device memory, for kernels that find them zero and leave them zero. That saves a memset a call.

Kernels that may run at the same time never share one: each stream has its own, and so has each captured call.
They are never freed, since a graph may hold their address.
"""

from __future__ import annotations

import threading
from collections import defaultdict

import torch
from torch import Tensor

from tileway.runtime.constants import upload

MOST = 1024  # for one call
_SLAB = 64 * MOST

_slabs: defaultdict[int, list[Tensor]] = defaultdict(list)
_used: dict[int, int] = {}
_of_streams: dict[tuple[int, int], int] = {}
_lock = threading.Lock()


def address(device: int, count: int) -> int:
    """Of `count` int32 counters for a launch on this device's current stream."""
    if _is_capturing(device):
        return _take(device, count)
    key = device, torch._C._cuda_getCurrentRawStream(device)
    return _of_streams.get(key) or _of_streams.setdefault(key, _take(device, MOST))


def _is_capturing(device: int) -> bool:
    if torch._C._cuda_getDevice() == device:
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _take(device: int, count: int) -> int:
    with _lock:
        if _used.get(device, _SLAB) + count > _SLAB:
            zeros = torch.zeros(_SLAB, dtype=torch.int32, device="cpu")
            _slabs[device].append(upload(zeros, torch.device("cuda", device)))
            _used[device] = 0
        _used[device] += count
        return _slabs[device][-1].data_ptr() + 4 * (_used[device] - count)
