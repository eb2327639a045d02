"""Small calls that reach every CUDA kernel and its branches, for compute-sanitizer (`make sanitize`)."""

import pytest
import torch

from support.routes import only
from support.vdn_stages import ON_TOKENS, assert_rounded_once, conv, silu
from tileway.ops.vdn.stages.cubin import RUN

pytestmark = [pytest.mark.gpu, pytest.mark.sanitize, pytest.mark.usefixtures("route"), only("cubin")]


@pytest.mark.parametrize("make", ON_TOKENS.values(), ids=ON_TOKENS)
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 16), (19, 7, 3, 128), (2, 5, 1, 256, torch.float16)], ids=["one row", "ragged", "fp16"]
)
def test_each_stage(make, sizes):
    assert_rounded_once(make(*sizes))


def test_the_other_order_without_l2norm():
    assert_rounded_once(conv(RUN + 2).given(l2norm=False, frame_major=True))
    assert_rounded_once(silu().given(l2norm=False, per_frame=None))
