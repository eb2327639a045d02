from itertools import pairwise

import pytest
import torch

from support.routes import DEVICE
from tileway.runtime import counters

pytestmark = pytest.mark.gpu


def assert_apart(addresses):
    assert all(later - earlier >= 4 * counters.MOST for earlier, later in pairwise(sorted(addresses)))


def test_each_stream_keeps_counters_of_its_own():
    mine = counters.address(DEVICE.index, 1)
    with torch.cuda.stream(torch.cuda.Stream()):
        other = counters.address(DEVICE.index, 1)
    assert counters.address(DEVICE.index, counters.MOST) == mine
    assert_apart([mine, other])


def test_each_captured_call_has_its_own_even_if_that_takes_new_memory():
    graph, x = torch.cuda.CUDAGraph(), torch.zeros(1, device=DEVICE)
    with torch.cuda.graph(graph):
        x += 1
        addresses = [counters.address(DEVICE.index, counters.MOST) for _ in range(100)]
    graph.replay()
    assert_apart([*addresses, counters.address(DEVICE.index, 1)])
    assert x.item() == 1
    assert not any(slab.any() for slab in counters._slabs[DEVICE.index])
