"""Small calls that reach every CUDA kernel and its branches, for compute-sanitizer (`make sanitize`)."""

import pytest
import torch

from support import int8
from support.attention import behind, dense, masked
from support.routes import only
from support.sanitizer import judged_on_cpu
from support.tensors import LAYOUTS, indices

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
