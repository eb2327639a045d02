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


def laid_out(x, layout):
    """One of `LAYOUTS`, for a tensor of two to five axes."""
    if x.dim() == 5:
        return laid_out(x.flatten(0, 1), layout).unflatten(0, x.shape[:2])
    axis = x.dim() - 2
    return LAYOUTS[layout](x) if x.dim() == 4 else laid_out(x.unsqueeze(axis), layout).squeeze(axis)


def keys_last(v):
    """`v` as a view of a `[batch, heads, dim, seq]` cache."""
    return _permuted(v, 0, 2, 3, 1)


def spaced(x):
    """`x` with twice the strides, and other values in between."""
    return torch.stack([x, ~x if x.dtype == torch.bool else x + 1], dim=-1)[..., 0]


def far_apart(x, axis):
    """`x` with one stride so large that the offsets along it pass 2**31. From three entries on, it fits 32 bits."""
    torch.cuda.empty_cache()  # an earlier one of another size would keep its gigabytes
    x = x.movedim(axis, 0).contiguous()
    stride = (2**31 // (len(x) - 1) // 128 + 1024) * 128
    return x.new_empty_strided(x.shape, (stride, *x.stride()[1:])).copy_(x).movedim(0, axis)
