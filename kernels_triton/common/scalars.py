"""Indices and numbers whose type is known only at run time, so that neither it nor their absence is compiled in.

A kernel takes each as an `ADDRESS` and a `form` (see `launch.form`), and specialises on neither.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.launch import KINDS

ADDRESS = tl.pointer_type(tl.int8)  # as an annotation, it overrides a tensor's own type and also admits an integer
INT64, FLOAT32, BFLOAT16, FLOAT16, FLOAT64 = (
    tl.constexpr(KINDS.index(name)) for name in ("int64", "float32", "bfloat16", "float16", "float64")
)


@triton.jit
def moved(x, distance):
    """`distance` is in bytes."""
    return x.to(ADDRESS) + distance


@triton.jit
def _read(x, form, index, mask, TYPE: tl.constexpr, SKIP: tl.constexpr = 0):
    at = moved(x, index.to(tl.int64) * (form >> 3)).to(tl.pointer_type(TYPE))
    return tl.load(at + SKIP, mask=mask, other=0)


@triton.jit
def integers(x, form, index, mask=True):
    """`x[index]` as int64: 0 where it is masked or absent."""
    is_wide = form & 7 == INT64
    low = _read(x, form, index, (form != 0) & mask, tl.int32).to(tl.int64)
    high = _read(x, form, index, is_wide & mask, tl.int32, 1).to(tl.int64)
    return tl.where(is_wide, (high << 32) | (low ^ (low >> 32 << 32)), low)


@triton.jit
def numbers(x, form, index, default):
    """`x[index]` as fp32. All but one of the terms are 0."""
    kind = form & 7
    value = tl.where(form == 0, default, _read(x, form, index, kind == FLOAT32, tl.float32))
    value += _read(x, form, index, kind == BFLOAT16, tl.bfloat16).to(tl.float32)
    value += _read(x, form, index, kind == FLOAT16, tl.float16).to(tl.float32)
    return value + _read(x, form, index, kind == FLOAT64, tl.float64).to(tl.float32)
