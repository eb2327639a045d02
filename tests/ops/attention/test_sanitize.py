"""Small calls that reach every CUDA kernel and its branches, for compute-sanitizer (`make sanitize`)."""

import pytest
import torch

from support import int8, sparsity
from support.attention import behind, dense, masked, sparse, sparse_with_everything
from support.routes import only
from support.sanitizer import judged_on_cpu
from support.tensors import LAYOUTS, assert_same, indices
from tileway.ops import plans
from tileway.ops.attention import cubin

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize, pytest.mark.usefixtures("route"), only("cubin")]


def padded_text():
    """The first sample has two whole tiles of hidden keys, and the second has no key."""
    return behind(indices([[True] * 77 + [False] * 179, [False] * 256], torch.bool), dense(65, 256, dim=128))


CALLS = {
    "ragged": lambda: dense(70, 333, dim=128),
    "more_queries_than_keys": lambda: dense(333, 70, batch=1, heads=(3, 3), dtype=torch.float16),
    "one_query_and_one_key": lambda: dense(1, 1, heads=(10, 2)),
    "key_mask": lambda: masked(200, 333, heads=(6, 2)),
    "key_mask_fp16_128": lambda: masked(129, 700, batch=1, heads=(2, 1), dim=128, dtype=torch.float16),
    "padded_text": padded_text,
    "cropped": lambda: masked().mapped(LAYOUTS["cropped"]),
}


@pytest.mark.parametrize("name", CALLS)
def test_in_full_precision(name):
    judged_on_cpu(CALLS[name]()).assert_accurate()


@pytest.mark.parametrize("name", CALLS)
def test_in_int8(name):
    int8.assert_within(judged_on_cpu(int8.quantized(CALLS[name]())))


SPARSE_CALLS = {
    "one_token": lambda: sparse(1, heads=(10, 2)),
    "ragged": lambda: sparse(129, 700, dim=128),
    "more_queries_than_keys": lambda: sparse(700, 70, batch=1, heads=(3, 3), dtype=torch.float16),
    "two_steps_of_summaries": lambda: sparse(65, 5000, batch=1, heads=(2, 1), dim=128, sparsity=0.95),
    "many_queries": lambda: sparse(4097, 129, batch=1, heads=(1, 1)),
    "prefix_suffix_and_key_mask": sparse_with_everything,
    "only_a_prefix": lambda: sparse(100, make=masked, dim=128, prefix=100),
    "padded_text": lambda: padded_text().given(sparsity=0.5),
    "cropped": lambda: sparse(make=masked).mapped(LAYOUTS["cropped"]),
}


@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("name", SPARSE_CALLS)
def test_with_sparsity(name, precision):
    sparsity.assert_right(SPARSE_CALLS[name]().given(precision=precision), device="cpu")


@pytest.mark.parametrize("precision", ["full", "int8"])
def test_heads_in_parts_and_block_scores_in_chunks(monkeypatch, precision):
    sample = sparse(4300, batch=1, heads=(6, 3), sparsity=0.95, prefix=70, precision=precision)
    whole = sample()
    for name, value in {"COPY_SHARE": 0, "COPY_BYTES": 1, "SCORE_SHARE": 0, "SCORE_BYTES": 0}.items():
        monkeypatch.setattr(cubin, name, value)
    plans.forget()
    assert_same(sparsity.assert_right(sample, device="cpu")[0], whole.cpu())
    plans.forget()
