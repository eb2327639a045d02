"""The default route, and Hopper's `cubin_portable`, on a GPU that is busy or full."""

from contextlib import contextmanager, suppress
from itertools import count, islice

import pytest
import torch

from support.operations import WITH_PRECISION
from support.routes import DEVICE, HAS_GPU, only
from support.stress import GENERATORS
from support.stress.dice import Dice
from support.stress.guard import Guard
from support.tensors import assert_same

pytestmark = [pytest.mark.usefixtures("route", "deterministic"), only("auto")]

# Each is an operation, and which of `OPTIONS` its call has.
OPTIONS = {"precision", "sparsity", "k_new"}
FORMS = {
    **{name: (name, set()) for name in GENERATORS},
    **{f"{name}_in_int8": (name, {"precision"}) for name in WITH_PRECISION},
    "sparse_attention": ("attention", {"sparsity"}),
    "sparse_attention_in_int8": ("attention", {"sparsity", "precision"}),
    "decode_attention_with_a_write": ("decode_attention", {"k_new"}),
}


def options_of(name, sample):
    given = OPTIONS & (sample.inputs.keys() | sample.options.keys())
    return given - {"sparsity"} if name == "vsa" else given  # There it only stands for `topk`.


@pytest.fixture(params=[pytest.param(x, id=label, marks=pytest.mark.operation(x[0])) for label, x in FORMS.items()])
def sample(request):
    """The largest of a few random calls of one form."""
    name, options = request.param
    samples = (GENERATORS[name](Dice(seed, is_small=not HAS_GPU)).sample for seed in count())
    few = islice((each for each in samples if options_of(name, each) == options), 8)
    return max(few, key=lambda each: sum(x.numel() for x in each.inputs.values()))


def raw(results):
    return torch.cat([x.flatten().view(torch.uint8) for x in results.values()])


@pytest.mark.gpu
def test_repeats_under_a_competing_stream_give_equal_bits(sample, pytestconfig):
    repeats, first = 1000 if pytestconfig.getoption("calls") else 20, raw(sample.results())
    # Few tiles and a long sum: it holds on to some processors while the call runs on the others.
    load, rival = torch.ones(1024, 32_768, dtype=torch.bfloat16, device=DEVICE), torch.cuda.Stream()
    differing = torch.zeros((), dtype=torch.int64, device=DEVICE)
    rival.wait_stream(torch.cuda.current_stream())
    for _ in range(repeats):
        with torch.cuda.stream(rival):
            torch.mm(load, load.T)
        differing += (raw(sample.results()) != first).any()
    torch.cuda.synchronize()
    assert differing.item() == 0


@contextmanager
def no_memory_left():
    """For this process alone: it may reserve no more, and what it has reserved is taken."""
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-9, DEVICE)
    ballast = []
    try:
        for size in (1 << 26, 1 << 23, (1 << 20) + 512, 1 << 17, 1 << 13, 512):
            with suppress(torch.OutOfMemoryError):
                while True:
                    ballast.append(torch.empty(size, dtype=torch.uint8, device=DEVICE))
        yield
    finally:
        ballast.clear()
        torch.cuda.set_per_process_memory_fraction(1.0, DEVICE)


@pytest.mark.gpu
def test_a_good_call_follows_one_that_ran_out_of_memory(sample):
    expected = sample.results()
    with no_memory_left(), pytest.raises(torch.OutOfMemoryError):
        sample.results()
    assert_same(sample.results(), expected)


@pytest.mark.filterwarnings("error::tileway.RouteWarning")  # a full GPU is no reason to take another route
def test_a_good_call_follows_a_failure_of_each_allocation(sample):
    expected = sample.results()
    for fails_at in count():
        try:
            with Guard(fails_at).allocating():
                results = sample.results()
        except torch.OutOfMemoryError:
            continue
        break
    assert_same(results, expected)
