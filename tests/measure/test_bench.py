"""What surrounds a contender while it is timed."""

import os
from functools import partial

import pytest
import torch

from tileway.measure import bench
from tileway.measure.accuracy import against_truth
from tileway.measure.cases import Benchmark, Mode, Peer, Workload
from tileway.measure.rows import Entry


def stopwatch_on(call):
    """Measures `call` in the deterministic mode, as a route or as a peer."""

    def prepare(device):
        x = torch.ones(4, device=device)
        return Workload({"x": x}, call, partial(against_truth, "out", truth=x, limit=0))

    benchmark = Benchmark("small", "ones", prepare, [])
    return lambda contender: bench.Stopwatch(0)(Entry("vsa", benchmark, Mode.DETERMINISTIC, contender))


def test_determinism_holds_for_our_route_and_for_nothing_after_it(monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG")
    seen = []

    def call(x):
        seen.append((torch.are_deterministic_algorithms_enabled(), "CUBLAS_WORKSPACE_CONFIG" in os.environ))
        return x @ torch.eye(4, device=x.device)

    for contender, is_deterministic in (("reference", True), (Peer("peer", call), False)):
        seen.clear()
        assert stopwatch_on(call)(contender).ok
        assert set(seen) == {(is_deterministic, False)}
        assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize(
    ("mode", "teraflop", "gigabytes"),
    [(Mode.FORWARD, 2, 3), (Mode.BACKWARD, 5, None), (Mode.TRAINING, 7, None), (Mode.HOST, None, None)],
)
def test_the_rates_count_the_passes_that_are_timed(mode, teraflop, gigabytes):
    def prepare(device):
        return Workload({"x": torch.ones(4, device=device)}, lambda x: x * x, flops=2e12, moved_bytes=3 * 10**9)

    def work(contender):
        found = bench.Stopwatch(0)(Entry("vsa", Benchmark("small", "ones", prepare, []), mode, contender))
        return [rate and pytest.approx(rate * found.ms / 1e3) for rate in (found.tflops, found.gbps)]

    assert work("reference") == [teraflop, gigabytes]
    assert work(Peer("other work", lambda x: x * x, yardstick=True)) == [None, None]


def test_only_8_bit_contenders_get_the_looser_bound():
    def call(x, precision="full"):
        return x * (1.04 if precision == "int8" else 1)

    def prepare(device):
        x = torch.ones(4, device=device)
        return Workload({"x": x}, call, partial(against_truth, "out", truth=x, limit=0.02), flops=1e9)

    def measured(mode, contender):
        return bench.Stopwatch(0)(Entry("vsa", Benchmark("small", "ones", prepare, []), mode, contender))

    full, int8 = (measured(mode, "reference") for mode in (Mode.FORWARD, Mode.INT8))
    assert (full.error, int8.error) == (0, pytest.approx(0.04))
    assert int8.tflops == pytest.approx(1 / int8.ms)
    rounding = partial(call, precision="int8")
    assert measured(Mode.INT8, Peer("peer", rounding, is_8_bit=True)).ok
    assert "wrong result" in measured(Mode.INT8, Peer("peer", rounding)).message
    assert measured(Mode.INT8, Peer("peer", call, yardstick=True)).tflops is None


def test_a_step_that_cannot_be_deterministic_fails_the_deterministic_mode():
    def call(x):
        return x.clone().put_(torch.zeros(1, dtype=torch.int64, device=x.device), x[:1])

    with pytest.raises(UserWarning, match="does not have a deterministic implementation"):
        stopwatch_on(call)("reference")
    assert not torch.are_deterministic_algorithms_enabled()
