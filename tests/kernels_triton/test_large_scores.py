"""One key outscores all others by far, so each row's weights are one-hot, and the largest must be exactly 1.

A fused multiply-add keeps the rounding error of `score · scale`, which at these sizes is far from 0 as an exponent.
"""

import math

import numpy as np
import pytest
import torch

import tileway
from support.routes import DEVICE, HAS_GPU
from support.tensors import assert_same, noise

TOKENS, DIM, BEST = 128, 128, 70


@pytest.fixture(autouse=True)
def _fused_on_triton(monkeypatch):
    torch.manual_seed(0)
    if not HAS_GPU:
        fuse_multiply_adds(monkeypatch)
    with tileway.use_route("triton"):
        yield


def fuse_multiply_adds(monkeypatch):
    """Makes the interpreter round `tl.fma(a, b, c)` and `a * b - c` only once, as a GPU does."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    multiply, subtract = InterpreterBuilder.create_fmul, InterpreterBuilder.create_fsub

    def fma(_self, a, b, c):
        return TensorHandle((a.data.astype(np.float64) * b.data + c.data).astype(c.data.dtype), c.dtype.scalar)

    def remembering(self, a, b):
        product = multiply(self, a, b)
        product.factors = a, b
        return product

    def fusing(self, a, b):
        if hasattr(a, "factors"):
            return fma(self, *a.factors, TensorHandle(-b.data, b.dtype))
        return subtract(self, a, b)

    monkeypatch.setattr(InterpreterBuilder, "create_fma", fma)
    monkeypatch.setattr(InterpreterBuilder, "create_fmul", remembering)
    monkeypatch.setattr(InterpreterBuilder, "create_fsub", fusing)


def one_hot(size, queries=TOKENS):
    """Returns q, k and v. Each query's product with key `BEST` is near `size`, and differs from the next query's."""
    q = (noise(1, queries, 1, DIM).abs() + 0.5) * math.sqrt(size / DIM)
    k, v = noise(1, TOKENS, 1, DIM), noise(1, TOKENS, 1, DIM)
    k[:, BEST] = math.sqrt(size / DIM)
    return q, k, v


def assert_is_best_value(out, v):
    assert_same(out, v[:, BEST : BEST + 1].expand_as(out))


def attend_to_all(q, k, v, **options):
    return tileway.block_sparse_attention(q, k, v, torch.ones(1, 1, 2, 2, dtype=torch.bool, device=DEVICE), **options)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("size", [1e6, 1e11])
def test_block_sparse_attention(size, sign):
    q, k, v = one_hot(size)
    assert_is_best_value(attend_to_all(sign * q, k, v, scale=sign * DIM**-0.5), v)


@pytest.mark.parametrize("scale", [DIM**-0.5, 10.0])
def test_qat_attention(scale):
    """NVFP4 saturates at 2688, so only a scale takes its scores to 10¹⁰. A weight of 1 is quantised to 33/32."""
    q, k, v = one_hot(1e8)
    expected = (tileway.nvfp4_fake_quantize(v).float() * (33 / 32)).to(v.dtype)
    assert_is_best_value(tileway.qat_attention(q, k, v, scale=scale), expected)


@pytest.mark.parametrize("size", [1e6, 1e11])
def test_decode_attention(size):
    q, k, v = one_hot(size, queries=4)
    assert_is_best_value(tileway.decode_attention(q, k, v), v)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("size", [1e6, 1e11])
def test_block_sparse_gradients(size, sign):
    """Small whole numbers make `d_out · v` exact in any order, so dq and dk are exactly 0."""
    q, k, v = one_hot(size)
    qkv = [x.requires_grad_() for x in (sign * q, k, v.round())]
    d_out = noise(*q.shape).round()
    dq, dk, dv = torch.autograd.grad(attend_to_all(*qkv, scale=sign * DIM**-0.5), qkv, d_out)
    expected = torch.zeros_like(dv)
    expected[:, BEST] = d_out.sum(1)
    assert_same((dq, dk, dv), (torch.zeros_like(dq), torch.zeros_like(dk), expected))
