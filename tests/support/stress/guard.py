"""Guard bands around every tensor of a call, so that a stray read gives NaN and a stray write is seen."""

import math
from contextlib import contextmanager

import pytest
import torch

from support.routes import DEVICE
from tileway.ops import plans
from tileway.ops.operands import ALIGNMENT
from tileway.runtime import torch_compat

BAND = 1 << 14  # bytes
REGULAR = 16  # elements: Triton compiles anew for a stride that is not a multiple of this
POISON = 0xFF  # NaN in every floating-point type, and -1 in an index

_new_empty, _empty_like = torch.Tensor.new_empty, torch.empty_like


class Guard:
    """Watches the memory of one call. The allocation with the number `fails_at` runs out of memory."""

    def __init__(self, fails_at=None):
        self.fails_at = fails_at
        self.allocations = []
        self.inputs = []  # each one's memory, and a copy of that

    @contextmanager
    def allocating(self):
        """Meanwhile, what the routes allocate is poison between two bands.

        A dispatch mode would not do: it sees nothing inside an operator, and turns the eager shortcut off.
        """
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.Tensor, "new_empty", lambda x, *size, **kind: self._allocate(x, size, **kind))
            patch.setattr(torch.Tensor, "new_zeros", lambda x, *size, **kind: x.new_empty(*size, **kind).zero_())
            patch.setattr(torch, "empty_like", lambda x: _dense(x.new_empty(x.shape), x))
            patch.setattr(torch_compat, "allocator", _allocator)
            plans.forget()  # A plan from before the guard would allocate as it did then.
            yield self

    def placed(self, x, dice, multiple=None):
        """The values of `x` in a random layout, amid poison. `Trial` describes `multiple`."""
        strides, offset = _layout(x, dice, multiple)
        span = sum((length - 1) * stride for length, stride in zip(x.shape, strides, strict=True)) + 1
        memory = _poison(x, (offset + max(span, 0)) * x.element_size())
        placed = _inside(memory, x.dtype, x.shape, strides, offset=offset).copy_(x)
        self.inputs.append((memory, memory.clone()))
        return placed

    def owns(self, x):
        return any(x.untyped_storage().data_ptr() == memory.data_ptr() for memory in self.allocations)

    def damage(self):
        """How many bytes have changed, by place. The counts stay on the device."""
        bands = [band for memory in self.allocations for band in (memory[:BAND], memory[-BAND:])]
        counts = {"beside an allocation": (torch.cat(bands) != POISON).sum()} if bands else {}
        if self.inputs:
            now, before = map(torch.cat, zip(*self.inputs, strict=True))
            counts["in or beside an argument"] = (now != before).count_nonzero()
        return counts

    def _allocate(self, like, size, dtype=None, device=None):
        # Triton's interpreter makes a handle for an argument, and a GPU's index tables are built on the host.
        if device is not None or like.device != DEVICE:
            return _new_empty(like, *size, dtype=dtype, device=device)
        if len(self.allocations) == self.fails_at:
            raise torch.OutOfMemoryError
        shape, dtype = size if isinstance(size[0], int) else size[0], dtype or like.dtype
        self.allocations.append(_poison(like, math.prod(shape) * dtype.itemsize))
        return _inside(self.allocations[-1], dtype, shape)


def _poison(like, size):
    return torch.full((size + 2 * BAND,), POISON, dtype=torch.uint8, device=like.device)


def _inside(memory, dtype, *layout, offset=0):
    """Not a view, which autograd would treat otherwise than a new tensor."""
    start = BAND // dtype.itemsize + offset
    return _new_empty(memory, 0, dtype=dtype).set_(memory.untyped_storage(), start, *layout)


def _dense(new, like):
    """`new` with the strides that `torch.empty_like` would give it."""
    strides = like.stride() if like.is_contiguous() else _empty_like(like, device="meta").stride()
    return new.set_(new.untyped_storage(), new.storage_offset(), like.shape, strides)


def _allocator(shape, dtype, device):
    """A plan outlives the guard, so it looks `new_empty` up on each call."""
    nothing = torch.empty(0, dtype=dtype, device=device)
    return lambda: nothing.new_empty(shape)


def _layout(x, dice, multiple):
    """Strides and an offset: the outer axes in any order and with gaps, and now and then nothing aligned."""
    axes = list(range(x.dim()))
    inner = min(reversed(axes), key=lambda axis: x.stride(axis) if x.shape[axis] > 1 else math.inf, default=0)
    inner = axes[-1] if axes and (x.is_contiguous() or x.shape[inner] < 2) else inner
    if dice.chance():
        dice.shuffle(axes)
    order = sorted(axes, key=lambda axis: axis == inner) if dice.chance(0.96) else axes
    unit = ALIGNMENT // x.element_size() if dice.chance(0.94) else 1
    has_gaps, strides, step = dice.chance(), [0] * x.dim(), 1 if dice.chance(0.97) else 2
    if multiple and x.dim() > 2:
        order, unit, step = sorted(axes, key=lambda axis: axis == inner), max(multiple, ALIGNMENT // x.itemsize), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(x.shape[axis], 1) + (dice.among(0, 0, 1, 2) if has_gaps else 0)
        step += -step % unit
    return strides, unit * dice.randrange(4)
