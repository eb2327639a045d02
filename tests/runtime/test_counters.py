from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest
import torch

import tileway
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


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("operation", ["decode_attention", "vsa"])
def test_threads_on_the_per_thread_default_stream_share_nothing(operation):
    """These streams all have the handle 2, but run at the same time."""

    def call(x):
        if operation == "vsa":
            return tileway.vsa(x, x, x, grid=(8, 16, 16), sparsity=0.5, gate=x)
        return tileway.decode_attention(x[:, :1], x, x)

    def repeat(x):
        stream = torch.cuda.ExternalStream(2)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # Meanwhile the queues fill.
            results = [call(x) for _ in range(100 if operation == "decode_attention" else 10)]
        stream.synchronize()
        return results

    inputs = torch.randn(4, 1, 2048, 2, 128, dtype=torch.bfloat16, device=DEVICE).unbind()
    expected = [call(x) for x in inputs]
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        for results, right in zip(list(pool.map(repeat, inputs)), expected, strict=True):
            assert all(torch.equal(result, right) for result in results)
