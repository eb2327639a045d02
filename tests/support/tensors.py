"""Test tensors on the device that the routes run on."""

import math

import torch

from support.routes import DEVICE


def noise(*shape, dtype=torch.bfloat16, times=1):
    """Drawn on the CPU, so that a test sees the same numbers on every machine."""
    return (torch.randn(shape) * times).to(DEVICE, dtype)


def coins(*shape, chance=0.5):
    return (torch.rand(shape) < chance).to(DEVICE)


def indices(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def assert_same(results, expected):
    """Equal values and dtypes, in tensors or in collections of them. NaN equals NaN."""
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


def _among_nan(x, shape, view):
    """`x` as a view of a larger tensor, so that a read beside it shows."""
    return view(x.new_full(shape(*x.shape), math.nan)).copy_(x)


def _permuted(x, *order):
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


# Each gives a `[batch, seq, heads, dim]` tensor other strides. All but the expanded ones keep its values.
READ_IN_PLACE = {
    "fused": lambda x: _among_nan(x, lambda b, s, h, d: (b, s, 3, h, d), lambda y: y[:, :, 1]),
    "heads_first": lambda x: _permuted(x, 0, 2, 1, 3),
    "seq_first": lambda x: _permuted(x, 1, 0, 2, 3),
    "cropped": lambda x: _among_nan(x, lambda b, s, h, d: (b, s + 6, h + 1, d + 8), lambda y: y[:, 3:-3, 1:, 8:]),
    "expanded_batch": lambda x: x[:1].expand_as(x),
    "expanded_heads": lambda x: x[:, :, :1].expand_as(x),
}
COPIED = {
    "strided_dim": lambda x: _permuted(x, 0, 1, 3, 2),
    "misaligned_base": lambda x: _among_nan(x, lambda *_: (x.numel() + 1,), lambda y: y[1:].view(x.shape)),
    "misaligned_stride": lambda x: _among_nan(x, lambda b, s, h, d: (b, s, h, d + 1), lambda y: y[..., :-1]),
}
LAYOUTS = READ_IN_PLACE | COPIED
