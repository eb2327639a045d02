"""The time and peak memory of a call."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch

BUDGET_SECONDS = 0.25
NOISE = 0.05  # Two times that differ by less than this share count as equal.
MIN_RUNS = 3
MAX_RUNS = 200
GRAPH_CALLS = 20
HOST_CALLS = 50  # So few calls in a row cannot fill the launch queue, which would make the host wait.
MAX_HOST_CALLS = MAX_RUNS * HOST_CALLS
SLOW_CALL_SECONDS = 0.005  # A call that takes the host this long is timed alone, so that its row stays short.
FLUSH_BYTES = 256 * 2**20  # This is twice the largest L2, a B200's 126 MB.


@dataclass(frozen=True)
class Timing:
    """The median time of a call, and the most GPU memory it held at once, results included (None on a CPU)."""

    ms: float
    runs: int
    peak_bytes: int | None


def time_call(call: Callable[[], object], device: torch.device, budget: float = BUDGET_SECONDS) -> Timing:
    """Run a call that is already warm for about `budget` seconds. A CUDA `device` must be the current one."""
    if device.type != "cuda":
        times = _repeat(lambda runs: _cpu_times(call, runs), budget)
        return Timing(statistics.median(times), len(times), None)
    flush = torch.empty(FLUSH_BYTES // 4, dtype=torch.int32, device=device)
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    times = _repeat(lambda runs: _gpu_times(call, runs, flush), budget)
    return Timing(statistics.median(times), len(times), torch.cuda.max_memory_allocated() - before)


def time_graph(call: Callable[[], object], device: torch.device, budget: float = BUDGET_SECONDS) -> Timing:
    """The time of one call among `GRAPH_CALLS` in a CUDA graph. L2 is flushed before each replay, not within it."""
    graph, stream = torch.cuda.CUDAGraph(), _capture_stream(device)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()  # Libraries set up a stream's workspace on first use.
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(GRAPH_CALLS):
            call()
    peak = torch.cuda.max_memory_allocated() - before
    graph.replay()  # The first replay uploads it.
    replays = time_call(graph.replay, device, budget)
    return Timing(replays.ms / GRAPH_CALLS, replays.runs, peak)


def time_host(call: Callable[[], object], device: torch.device, budget: float = BUDGET_SECONDS) -> Timing:
    """The time that a call takes to return, among `HOST_CALLS` in a row that do not wait for the GPU."""

    def run() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        calls = HOST_CALLS if time.perf_counter() - start < SLOW_CALL_SECONDS else 1
        for _ in range(calls - 1):
            call()
        return (time.perf_counter() - start) * 1e3 / calls

    times = _repeat(lambda runs: [run() for _ in range(runs)], budget)
    return Timing(statistics.median(times), len(times), None)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _repeat(times_of: Callable[[int], list[float]], budget: float) -> list[float]:
    start = time.perf_counter()
    first = times_of(1)
    runs = int(budget / (time.perf_counter() - start))
    return first + times_of(min(max(runs, MIN_RUNS), MAX_RUNS) - 1)


def _cpu_times(call: Callable[[], object], runs: int) -> list[float]:
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e3)
    return times


def _gpu_times(call: Callable[[], object], runs: int, flush: torch.Tensor) -> list[float]:
    # One sync at the end lets the host run ahead of the GPU, as it does in a model.
    event = partial(torch.cuda.Event, enable_timing=True)
    events = [(event(), event()) for _ in range(runs)]
    for start, end in events:
        flush.zero_()
        start.record()
        call()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) for start, end in events]
