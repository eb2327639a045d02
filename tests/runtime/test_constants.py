from collections import OrderedDict

import pytest
import torch

from support.routes import DEVICE
from tileway.runtime import constants


@pytest.fixture(autouse=True)
def _room_for_two(monkeypatch):
    monkeypatch.setattr(constants, "KEPT", 2)
    monkeypatch.setattr(constants, "_recent", OrderedDict())


def counting(length):
    return (torch.arange(2 * length, dtype=torch.int32).view(2, length).T,)


def table(length):
    return constants.on_device(DEVICE, counting, length)[0]


def test_a_table_arrives_on_the_device():
    assert table(3).device == DEVICE
    assert table(3).tolist() == [[0, 3], [1, 4], [2, 5]]


def test_the_table_unused_for_longest_is_dropped_but_serves_those_who_hold_it():
    one, two = table(1), table(2)
    assert table(1) is one
    table(3)
    assert table(1) is one
    assert table(2) is not two
    assert two.tolist() == [[0, 2], [1, 3]]


@pytest.mark.gpu
def test_a_table_first_needed_in_a_capture_is_kept_for_the_graph():
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = 2 * table(5)
    for length in range(6, 12):
        table(length)
    graph.replay()
    assert doubled.tolist() == (2 * counting(5)[0]).tolist()
