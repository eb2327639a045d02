"""What a call sends to the GPU."""

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile


def launches(call):
    """The names of the kernels, copies and memsets of `call()`, once it is warm."""
    call()
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
        call()
        torch.cuda.synchronize()
    return [event.name for event in profiler.events() if event.device_type == DeviceType.CUDA]


def captured(call):
    """A graph of `call()`, and the results that each replay writes."""
    call()  # Triton cannot load a kernel during a capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    return graph, results


def at_once(calls, rounds=20):
    """Each call's results, from a stream of its own. The streams are held back, so that their queues overlap."""
    streams, results = [torch.cuda.Stream() for _ in calls], [[] for _ in calls]
    torch.cuda.synchronize()
    torch.cuda._sleep(100_000_000)
    for stream in streams:
        stream.wait_stream(torch.cuda.current_stream())
    for _ in range(rounds):
        for call, stream, returned in zip(calls, streams, results, strict=True):
            with torch.cuda.stream(stream):
                returned.append(call())
    torch.cuda.synchronize()
    return results
