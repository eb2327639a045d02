"""How much memory a call takes."""

from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

from support.routes import HAS_GPU


def allocated_bytes(call):
    """All that `call()` allocates on the routes' device, whether or not it frees it."""
    if HAS_GPU:
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        call()
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profiler.events())


def peak_bytes(call):
    """The most memory that `call()` holds at once on the routes' device."""
    if not HAS_GPU:
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
            call()
        changes = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
        return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
