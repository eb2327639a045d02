"""Counters in device memory, for kernels that find them zero and leave them zero. That saves a memset a call.

Kernels that may run at the same time never share one: each stream has its own, and so has each captured call.
"""

from __future__ import annotations

import weakref
from collections import defaultdict
from contextlib import suppress

import torch
from torch import Tensor

from tileway.runtime import streams, tables
from tileway.runtime.torch_compat import current_stream

MOST = 1024  # for one call
_SLAB = 16 * MOST

_of_streams: dict[tuple[int, int], Tensor] = {}
_spare_slabs: defaultdict[int, list[Tensor]] = defaultdict(list)  # by device


def address(device: int, count: int) -> int:
    """The address of `count` int32 counters for a launch on this device's current stream."""
    stream = current_stream(device)
    if stream and streams.is_capturing(device):  # The legacy stream, whose handle is 0, cannot be captured.
        of_graph: _GraphCounters = streams.held_by_graph(device).setdefault(
            ("counters", device), _GraphCounters(device)
        )
        return of_graph.take(count)
    if (counters := _of_streams.get((device, stream))) is None:
        counters = _of_streams.setdefault((device, stream), _zeros(device, MOST))
    return counters.data_ptr()


def _zeros(device: int, count: int) -> Tensor:
    return tables.upload([torch.zeros(count, dtype=torch.int32, device="cpu")], torch.device("cuda", device))[0]


class _GraphCounters:
    """The counters of one graph's calls. When the graph is gone, its slabs serve the next."""

    def __init__(self, device: int) -> None:
        self._device, self._used = device, _SLAB
        self._slabs: list[Tensor] = []
        weakref.finalize(self, _spare_slabs[device].extend, self._slabs)

    def take(self, count: int) -> int:
        if self._used + count > _SLAB:
            self._slabs.append(self._new_slab())
            self._used = 0
        self._used += count
        return self._slabs[-1].data_ptr() + 4 * (self._used - count)

    def _new_slab(self) -> Tensor:
        with suppress(IndexError):
            return _spare_slabs[self._device].pop()
        return _zeros(self._device, _SLAB)
