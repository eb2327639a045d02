"""Small calls that reach every CUDA kernel and its branches, for compute-sanitizer (`make sanitize`)."""

import pytest
import torch

from support.decode import FP8, NO_PAGE, assert_near, attention, logits, merging
from support.routes import only

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize, pytest.mark.usefixtures("route"), only("cubin")]

CALLS = {
    "short": lambda: attention(70, heads=(3, 1)),
    "split": lambda: attention(700, [700, 0, 260], tokens=3, heads=(7, 1), dim=128, sinks=logits(7)),
    "teams_of_two": lambda: attention(300, [299, 17], heads=(12, 1), dim=256, page=3, dtype=torch.float16),
    "teams_of_four": lambda: attention(300, [300, 33], heads=(2, 1), dim=512, transposed=True),
    "fp8": lambda: attention(90, [90, 41], starts=[7, 0], cache=FP8, window=50, softcap=5.0, index=torch.int64),
    "fp8_transposed_pages": lambda: attention(300, [297, 6], starts=[5, 1], cache=FP8, page=8, transposed=True),
    "merge": lambda: merging(5, heads=3, dim=128, sinks=logits(3)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_call(name):
    sample = CALLS[name]()
    assert_near(sample(), sample.moved("cpu").truth())  # the sanitizer would check cuBLAS's kernels too


def test_indices_out_of_range():
    sample = attention(300, [300] * 3, starts=[0] * 3, page=16)
    sample.options["lengths"][0], sample.options["starts"][1], sample.options["page_table"][2, 5] = 9999, -99, NO_PAGE
    assert sample()[0].isnan().all()
