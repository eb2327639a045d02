"""`torch.compile` writes `out` where it lies, also inside a larger buffer."""

import pytest
import torch

from support.draft import attention, markov
from support.routes import only
from support.tensors import assert_same, noise

pytestmark = [
    pytest.mark.usefixtures("route", "compiler"),
    only("auto"),  # What a tracer does is the same on every route.
    pytest.mark.parametrize(
        "backend", ["aot_eager", pytest.param("inductor", marks=[pytest.mark.gpu, pytest.mark.slow])]
    ),
]


@pytest.mark.parametrize("make_sample", [attention, markov])
def test_out_may_be_a_slice_of_an_input_at_an_offset(make_sample, backend):
    sample = make_sample()
    result = sample()
    step = torch.compile(lambda pair: sample(out=pair[1]), fullgraph=True, backend=backend)
    for place in (2, 0, 1):
        buffer, expected = (result.new_zeros(3, 2, *result.shape) for _ in range(2))
        expected[place, 1] = result
        step(buffer[place])
        assert_same(buffer, expected)


def test_each_step_of_a_buffer_of_logits_is_updated_in_place(backend):
    sample, steps = markov(), noise(3, 3, 333, dtype=torch.float32)
    expected = torch.stack([sample(base=base) for base in steps])
    step = torch.compile(lambda base, out: sample(base=base, out=out), fullgraph=True, backend=backend)
    for place in (2, 0, 1):
        step(steps[place], steps[place])
    assert_same(steps, expected)
