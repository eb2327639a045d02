import math

import pytest
import torch

from tileway.measure import timing


@pytest.mark.parametrize(("budget", "runs"), [(0, timing.MIN_RUNS), (1e6, timing.MAX_RUNS)])
def test_the_count_of_runs_is_bounded(budget, runs):
    calls = []
    result = timing.time_call(lambda: calls.append(None), torch.device("cpu"), budget)
    assert (result.runs, len(calls), result.peak_bytes) == (runs, runs, None)


@pytest.mark.gpu
def test_the_peak_counts_the_result_and_temporaries_and_nothing_older():
    x = torch.ones(2**16, device="cuda")
    result = timing.time_call(lambda: (x + 1) * 2, x.device, budget=0)
    assert result.peak_bytes == 2 * x.nbytes
    assert result.ms > 0


@pytest.mark.parametrize(("slow", "in_a_row"), [(math.inf, timing.HOST_CALLS), (0, 1)])
def test_the_host_time_is_of_calls_in_a_row_unless_they_are_slow(monkeypatch, slow, in_a_row):
    monkeypatch.setattr(timing, "SLOW_CALL_SECONDS", slow)
    calls = []
    result = timing.time_host(lambda: calls.append(None), torch.device("cpu"), budget=0)
    assert (result.runs, len(calls)) == (timing.MIN_RUNS, timing.MIN_RUNS * in_a_row)


@pytest.mark.gpu
def test_every_replay_runs_all_the_calls():
    x = torch.zeros(1, device="cuda")
    result = timing.time_graph(lambda: x.add_(1), x.device, budget=0)
    assert x.item() == 1 + timing.GRAPH_CALLS * (1 + result.runs)
