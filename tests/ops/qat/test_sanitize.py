"""Small calls that reach every CUDA kernel and its branches, for compute-sanitizer (`make sanitize`)."""

import pytest
import torch

from support.qat import assert_within_limits, attention, quantization
from support.routes import only
from support.tensors import LAYOUTS, assert_same

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize, pytest.mark.usefixtures("route"), only("cubin")]

CALLS = {
    "whole_tiles": lambda: attention(256, heads=1),
    "ragged": lambda: attention(200, 333, batch=2),
    "one_key": lambda: attention(65, 1, heads=1),
    "many_tiles": lambda: attention(17, 1300, heads=1, dv="normalized", scale=-0.1),
    "cropped": lambda: attention(129).mapped(LAYOUTS["cropped"]),
}


@pytest.mark.parametrize("backward", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", CALLS)
def test_attention(name, backward):
    assert_within_limits(CALLS[name](), backward=backward)


@pytest.mark.operation("nvfp4_fake_quantize")
@pytest.mark.parametrize(("shape", "dtype"), [((2, 37, 3, 48), torch.bfloat16), ((5, 37), torch.float16)], ids=str)
def test_quantization(shape, dtype):
    sample = quantization(*shape, dtype=dtype)
    assert_same(sample().cpu(), sample.plain(sample.inputs["x"].cpu()))
