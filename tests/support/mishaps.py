"""Checks and contenders that go wrong, in a module that a child process can import."""

import signal
from functools import partial

import torch

import tileway
from tileway.measure.accuracy import Deviation, against_truth
from tileway.measure.cases import Workload


def err_by(error, _device):
    return [Deviation("out", error, limit=0.01)]


def refused(device):
    with tileway.use_route("cubin"):
        tileway.block_mean(torch.ones(1, 64, 1, 8, device=device))


def crash(*_, **__):
    signal.raise_signal(signal.SIGKILL)


def out_of_memory(x):
    raise torch.OutOfMemoryError


def double(x):
    print("chatter", flush=True)
    return 2 * x


def triple(x):
    return 3 * x


def double_with_a_nan_gradient(x):
    return 2 * x + (x - x).sqrt()


def workload(call, device):
    x = torch.ones(8, device=device)
    return Workload({"x": x}, call, partial(against_truth, "out", truth=2 * x, limit=0))
