"""Stand-ins for `tileway tune`, in a module that a child process can import."""

import time
from contextlib import ExitStack
from functools import partial

import torch

import tileway
from support import mishaps
from support.fake_driver import fake_gpu
from tileway.measure.cases import Benchmark, Mode
from tileway.routing import devices

MODEL = "Fake H100"

_for_good = ExitStack()


def benchmark(op, behaviours, shape="toy", *, in_a_child=False):
    """A workload that does what `behaviours` holds for the route that `op` is on: it sleeps so long, or calls that."""
    prepare = partial(_prepare, op, behaviours, in_a_child)
    return Benchmark(shape, "ones", prepare, [], (Mode.FORWARD, Mode.TRAINING, Mode.DETERMINISTIC))


def _prepare(op, behaviours, in_a_child, device):
    if in_a_child:
        _for_good.enter_context(fake_gpu())
        devices.model_of = lambda _: MODEL
    return mishaps.workload(partial(_call, op, behaviours), device)


def _call(op, behaviours, x):
    q = torch.empty(1, 512, 1, 64, dtype=torch.bfloat16)
    if op == "vsa":
        decision = tileway.explain(tileway.vsa, q, q, q, grid=(8, 8, 8), sparsity=0.5)
        assert decision.route_of("block_mean") == "cubin"  # A stage keeps its own route.
    else:
        decision = tileway.explain(tileway.block_mean, q)
    behaviour = behaviours[decision.route]
    if callable(behaviour):
        return behaviour(x)
    time.sleep(behaviour)
    return 2 * x
