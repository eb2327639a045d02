"""Without a GPU, every test of a Triton kernel relies on these two facts about the patched interpreter."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@triton.jit
def _cast(source, target):
    at = tl.arange(0, 1024)
    tl.store(target + at, tl.load(source + at).to(target.dtype.element_ty))


@triton.jit
def _square(source, target):
    at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(target + at, tl.dot(tl.load(source + at), tl.load(source + at)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_casts_round_to_nearest_even(dtype):
    if dtype == torch.float8_e4m3fn and DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this chip has no E4M3")
    wide = torch.arange(-512, 512, device=DEVICE) / 256  # ties of all three types
    narrow, back = torch.empty_like(wide, dtype=dtype), torch.empty_like(wide)
    _cast[(1,)](wide, narrow)
    _cast[(1,)](narrow, back)
    assert torch.equal(back, wide.to(dtype).float())


def test_dot_multiplies_bf16_values():
    x = (torch.arange(256, device=DEVICE).view(16, 16) % 7 - 3).bfloat16()
    square = torch.empty_like(x, dtype=torch.float32)
    _square[(1,)](x, square)
    assert torch.equal(square, x.float() @ x.float())
