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
