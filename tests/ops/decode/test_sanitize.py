"""Small calls that reach every CUDA kernel and its branches, and Triton's cache write, for `make sanitize`."""

import pytest
import torch

from support.decode import (
    FP8,
    NO_PAGE,
    assert_near,
    assert_same_cache,
    attention,
    by_hand,
    head_scales,
    logits,
    merging,
)
from support.routes import fast_routes, only

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize, pytest.mark.usefixtures("route")]

CALLS = {
    "short": lambda: attention(70, heads=(3, 1)),
    "split": lambda: attention(700, [700, 0, 260], tokens=3, heads=(7, 1), dim=128, sinks=logits(7)),
    "teams_of_two": lambda: attention(300, [299, 17], heads=(12, 1), dim=256, page=3, dtype=torch.float16),
    "teams_of_four": lambda: attention(300, [300, 33], heads=(2, 1), dim=512, transposed=True),
    "padded_teams": lambda: attention(300, [299, 17], heads=(4, 1), dim=200, page=5),
    "fp8": lambda: attention(90, [90, 41], starts=[7, 0], cache=FP8, window=50, softcap=5.0, index=torch.int64),
    "fp8_transposed_pages": lambda: attention(300, [297, 6], starts=[5, 1], cache=FP8, page=8, transposed=True),
    "narrow_heads": lambda: attention(40, [40, 9], tokens=19, q_lengths=[19, 2], heads=(2, 1), dim=40),
    "merge": lambda: merging(5, heads=3, dim=128, sinks=logits(3)),
}


@only("cubin")
@pytest.mark.parametrize("name", CALLS)
def test_a_call(name):
    sample = CALLS[name]()
    assert_near(sample(), sample.moved("cpu").truth())  # the sanitizer would check cuBLAS's kernels too


WRITES = {
    "short": lambda: attention(70, heads=(3, 1), append=True),
    "split": lambda: attention(300, [300, 0, 258], tokens=5, q_lengths=[5, 5, 4], heads=(7, 1), dim=128, append=True),
    "fp8_pages": lambda: attention(40, [40, 2], tokens=3, dim=72, cache=FP8, page=3, append=True, **head_scales(2)),
    "transposed": lambda: attention(40, [40, 17], tokens=3, heads=(2, 1), dim=136, transposed=True, append=True),
}


@fast_routes
@pytest.mark.parametrize("name", WRITES)
def test_a_write(name):
    sample = WRITES[name]()
    written = by_hand(sample)
    assert_near(sample(), written.moved("cpu").truth())
    assert_same_cache(sample, written)


@fast_routes
@pytest.mark.parametrize("options", [{}, {"cache": FP8, "transposed": True}], ids=str)
@pytest.mark.parametrize("page", [None, 16])
def test_indices_out_of_range_write_nothing(page, options):
    """Each is out of range by so little that the sanitizer would see a write beside the cache."""
    sample = attention(304, [304] * 4, starts=[0] * 4, q_lengths=[2] * 4, tokens=2, page=page, append=True, **options)
    before, wrong = sample.mapped(torch.clone), sample.options
    wrong["lengths"][0], wrong["starts"][1], wrong["q_lengths"][2] = -1, -1, 3
    if page:
        wrong["page_table"][3, -1] = len(sample.inputs["k"])
    else:
        wrong["lengths"][3] = 305
    assert sample()[0].isnan().all()
    assert_same_cache(sample, before)


@only("cubin")
def test_indices_out_of_range():
    sample = attention(300, [300] * 3, starts=[0] * 3, page=16)
    sample.options["lengths"][0], sample.options["starts"][1], sample.options["page_table"][2, 5] = 9999, -99, NO_PAGE
    assert sample()[0].isnan().all()
