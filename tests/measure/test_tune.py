import pickle
from dataclasses import replace

import pytest
import torch

from support.fake_driver import fake_gpu
from tileway.measure.cases import Mode, cases_of
from tileway.measure.isolation import Failure
from tileway.measure.rows import Measurement
from tileway.measure.site import sort_routes
from tileway.measure.smoke import Refusal
from tileway.measure.tune import contest_of, rank
from tileway.routing import Implementation, Route, operations

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("modes", "times", "ranking"),
    [
        ([Mode.FORWARD], {"a": [1], "b": [0.97]}, "ab"),
        ([Mode.FORWARD], {"a": [1], "b": [0.97], "c": [0.5]}, "cab"),
        ([Mode.FORWARD], {"a": [3], "b": [2], "c": [1]}, "cba"),
        ([Mode.FORWARD, Mode.TRAINING], {"a": [1, 3], "b": [0.5, 3.1]}, "ba"),
        ([Mode.FORWARD, Mode.TRAINING], {"a": [1, 3], "b": [0.5, 3.3]}, "ab"),
        ([Mode.GRAPH, Mode.HOST], {"a": [10, 12], "b": [8, 40]}, "ab"),
        ([Mode.GRAPH, Mode.HOST], {"a": [100, 12], "b": [80, 40]}, "ba"),
    ],
)
def test_a_route_moves_up_only_if_it_wins_beyond_the_noise_and_loses_nowhere(modes, times, ranking):
    assert rank({route: dict(zip(modes, own, strict=True)) for route, own in times.items()}) == list(ranking)


def with_routes(**implementations):
    routes = tuple(Route(name, *each) for name, each in implementations.items())
    return replace(operations()["block_mean"], routes=routes)


def order_after(operation, **results):
    contest = contest_of(operation, CPU)
    assert contest.routes == list(results)
    for entry in contest.entries():
        result = results[entry.route]
        contest.add(entry, Measurement(ok=True, ms=result) if isinstance(result, int) else result)
    return "".join(contest.order())


def test_a_route_that_was_not_timed_keeps_its_place_and_a_failed_one_goes_last():
    cubin = operations()["block_mean"].routes[0].implementations[0]
    operation = with_routes(**{name: [replace(cubin)] for name in "abc"}, reference=[Implementation("plain")])
    with fake_gpu():
        assert order_after(operation, a=2, b=Refusal("off"), c=1) == "cba"
        assert order_after(operation, a=Failure("wrong"), b=Refusal("off"), c=1) == "bca"


def test_one_implementation_runs_once_on_a_chip():
    portable = operations()["block_mean"].routes[0].implementations[0]
    operation = with_routes(a=[replace(portable, chips=((9, 0),)), portable], b=[portable], c=[replace(portable)])
    with fake_gpu((9, 0)):
        assert order_after(operation, a=3, b=1, c=2) == "bca"
    with fake_gpu((8, 0)):
        assert sort_routes(operation, CPU)[1] == {"b": "on sm80 it is the same as a"}
        assert order_after(operation, a=Failure("wrong"), c=2) == "cab"


@pytest.mark.parametrize("name", operations())
def test_every_operation_has_shapes_for_a_gpu_that_reach_a_child(name, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Some GPU")
    monkeypatch.setattr("tileway.measure.dense._cudnn_runs", lambda _: False)
    with fake_gpu():
        contest = contest_of(operations()[name], torch.device("cuda", 0))
        entries = pickle.loads(pickle.dumps((contest.entries(), contest.smaller)))[0]
    assert {entry.mode for entry in entries} & {Mode.FORWARD, Mode.GRAPH}
    assert Mode.INT8 not in contest.modes
    assert contest.benchmark.shape != cases_of(contest.operation).benchmarks(CPU)[0].shape
