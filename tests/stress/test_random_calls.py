"""Random valid calls. A GPU runs them on its default route, Hopper also on `cubin_portable`, and a CPU on each."""

import math
import os
import sys
import traceback

import pytest
import torch

from support.routes import HAS_GPU, ROUTES, on, with_portable
from support.stress import GENERATORS, SHARES
from support.stress.dice import SERIES, Dice
from tileway.routing import operations

FEW = 8 if HAS_GPU else 2  # calls of each operation, without `--calls`
BATCH = SERIES  # calls in one test, so that one worker compiles a series' kernels
SHOWN = 4


def pytest_generate_tests(metafunc):
    if "seeds" not in metafunc.fixturenames:
        return
    calls, first = metafunc.config.getoption("calls"), metafunc.config.getoption("seed")
    batches = []
    for name, share in SHARES.items():
        seeds = range(first, first + (math.ceil(share * calls) if calls else FEW))
        batches += [(start / len(seeds), name, seeds[start : start + BATCH]) for start in range(0, len(seeds), BATCH)]
    # In turns, so that a run that is cut short has tried every operation.
    cases = [pytest.param(name, seeds, id=f"{name}-{seeds[0]}") for _, name, seeds in sorted(batches)]
    metafunc.parametrize(("name", "seeds"), cases)
    forced, usual = metafunc.config.getoption("route"), with_portable("auto") if HAS_GPU else ROUTES
    metafunc.parametrize("route", [on(name) for name in ([forced] if forced else usual)])


def test_every_operation_has_a_generator():
    assert GENERATORS.keys() == operations().keys()


@pytest.mark.filterwarnings("error::tileway.RouteWarning")  # or `reference` could be compared with itself
def test_random_calls(name, seeds, route, capfd):
    failures, is_triton = {}, route == "triton"
    options = {"shares_kernels": is_triton} if HAS_GPU else {"is_small": is_triton, "has_variants": True}
    for seed in seeds:
        dice = Dice(seed, **options)
        trial = GENERATORS[name](dice)
        arguments = trial.arguments  # a broken GPU could not tell them
        try:
            faults = trial.faults(dice, route)
        except Exception:  # noqa: BLE001  # the other seeds still get their turn
            faults = [traceback.format_exc(limit=-4)]
        if faults:
            failures[seed] = f"{name}, seed {seed}: {'; '.join(faults)}\n  {arguments}"
            leave_a_broken_gpu(failures[seed], capfd)
    if failures:
        pytest.fail("\n".join([f"seeds {list(failures)} fail", *list(failures.values())[:SHOWN]]), pytrace=False)


def leave_a_broken_gpu(report, capfd):
    """After an illegal access every call fails. A worker that ends is replaced, and the other tests get their turn."""
    try:
        if HAS_GPU:
            torch.cuda.synchronize()
    except RuntimeError:
        if "PYTEST_XDIST_WORKER" not in os.environ:
            pytest.exit(report)
        with capfd.disabled():
            print(report, file=sys.stderr, flush=True)
        os._exit(1)
