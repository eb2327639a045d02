import gc
import os
import threading
import time
import weakref
from collections import OrderedDict
from typing import NamedTuple

import pytest
import torch

import tileway
from support.fake_driver import fake_gpu
from support.routes import DEVICE
from tileway.ops.block_sparse import tables as engine_tables
from tileway.runtime import streams, tables


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch):
    monkeypatch.setattr(tables, "_cache", OrderedDict())


@pytest.fixture
def room_for_two(monkeypatch):
    monkeypatch.setattr(tables, "KEPT", 2)


class Counting(NamedTuple):
    pairs: torch.Tensor
    length: int
    last: torch.Tensor


def counting(length):
    numbers = torch.arange(2 * length, dtype=torch.int32)
    return Counting(numbers.view(2, length).T, length, numbers[-1:])


def table(length):
    return tables.on_device(DEVICE, counting, length).pairs


def test_tables_arrive_on_the_device():
    pairs, length, last = tables.on_device(DEVICE, counting, 3)
    assert pairs.device == last.device == DEVICE
    assert (pairs.tolist(), length, last.tolist()) == ([[0, 3], [1, 4], [2, 5]], 3, [5])


@pytest.mark.usefixtures("room_for_two")
def test_the_table_unused_for_longest_is_dropped_but_serves_those_who_hold_it():
    one, two = table(1), table(2)
    assert table(1) is one
    table(3)
    assert table(1) is one
    assert table(2) is not two
    assert two.tolist() == [[0, 2], [1, 3]]


def gated_vsa(width):
    x = torch.empty(1, 3 * width, 1, 64, dtype=torch.bfloat16)
    tileway.vsa(x, x, x, grid=(1, 3, width), sparsity=0.5, gate=x)


@pytest.mark.slow
def test_a_cycle_through_700_grids_builds_their_tables_once(monkeypatch):
    with fake_gpu():
        for width in range(1, 701):
            gated_vsa(width)
        monkeypatch.delattr(engine_tables, "slots")
        monkeypatch.delattr(engine_tables, "Members")
        with tileway.use_route("cubin"):  # These calls need new plans, but no new tables.
            for width in range(1, 701):
                gated_vsa(width)
    assert len(tables._cache) <= 3 * 700


def test_no_plan_keeps_tables_that_the_cache_has_dropped(monkeypatch):
    monkeypatch.setattr(tables, "KEPT", 8)
    with fake_gpu():
        gated_vsa(5)
        first = [weakref.ref(each.tokens) for each in tables._cache.values()]
        for width in range(100, 1000, 100):
            gated_vsa(width)
        gc.collect()
        assert [each() is None for each in first].count(True) >= 2  # Other grids may share the coarse branch's.


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_while_another_thread_builds_a_table():
    cpu, has_begun, may_end = torch.device("cpu"), threading.Event(), threading.Event()

    def slowly(length):
        has_begun.set()
        may_end.wait()
        return counting(length)

    builder = threading.Thread(target=tables.on_device, args=(cpu, slowly, 1))
    builder.start()
    has_begun.wait()
    if not (child := os.fork()):
        threading.Timer(30, os._exit, [1]).start()
        os._exit(tables.on_device(cpu, counting, 42).length)
    may_end.set()
    builder.join()
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 42


@pytest.mark.gpu
@pytest.mark.usefixtures("room_for_two")
def test_a_graph_keeps_its_tables_for_as_long_as_it_lives():
    graph = torch.cuda.CUDAGraph()
    for length in range(1, 3):
        table(length)
    with torch.cuda.graph(graph):
        doubled = 2 * table(5)  # This also frees an older table during the capture.
        held = weakref.ref(table(5))
    for length in range(6, 12):
        table(length)
    graph.replay()
    assert doubled.tolist() == (2 * counting(5).pairs).tolist()
    assert held() is not None

    del graph
    deadline = time.monotonic() + 10  # The driver reports it from a thread of its own.
    while held() is not None and time.monotonic() < deadline:
        torch.cuda.synchronize()
        streams.release_finished_graphs()
    assert held() is None


@pytest.mark.gpu
def test_forty_dropped_graphs_leave_nothing_behind(monkeypatch):
    monkeypatch.setattr(tables, "KEPT", 8)
    allocations, before = weakref.WeakSet(), len(streams._graphs)

    class Counted(tables._Allocation):
        def __init__(self, *args):
            super().__init__(*args)
            allocations.add(self)

    monkeypatch.setattr(tables, "_Allocation", Counted)
    for width in range(20, 60):
        x, graph = torch.randn(1, 9 * width, 1, 64, dtype=torch.bfloat16, device=DEVICE), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = tileway.vsa(x, x, x, grid=(3, 3, width), sparsity=0.5, gate=x)
        graph.replay()
        assert torch.equal(out, tileway.vsa(x, x, x, grid=(3, 3, width), sparsity=0.5, gate=x))
    gc.collect()
    assert len(streams._graphs) <= before + 4
    assert len(allocations) <= 20
