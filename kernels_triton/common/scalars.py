"""Loads of indices and numbers whose type is known only at run time, so that no type needs a compilation of its own.

A kernel takes each such tensor as an `ADDRESS` and a `form` (see `launch.form`), and specialises on neither. A form of
0 says that the tensor is absent.
"""

import triton
import triton.language as tl

from tileway.kernels_triton.common.launch import KINDS

ADDRESS = tl.pointer_type(tl.int8)  # as an annotation, it overrides a tensor's own type and also admits an integer
INT64, FLOAT32, BFLOAT16, FLOAT16, FLOAT64 = (
    tl.constexpr(KINDS.index(name)) for name in ("int64", "float32", "bfloat16", "float16", "float64")
)


@triton.jit
def offset_bytes(x, distance):
    return x.to(ADDRESS) + distance


@triton.jit
def _load_as(x, form, index, mask, TYPE: tl.constexpr, SKIP: tl.constexpr = 0):
    ptrs = offset_bytes(x, index.to(tl.int64) * (form >> 3)).to(tl.pointer_type(TYPE))
    return tl.load(ptrs + SKIP, mask=mask, other=0)


@triton.jit
def load_ints(x, form, index, mask=True):
    """Returns `x[index]` as int64, or 0 where it is masked or `x` is absent."""
    is_int64 = form & 7 == INT64
    low = _load_as(x, form, index, (form != 0) & mask, tl.int32).to(tl.int64)
    high = _load_as(x, form, index, is_int64 & mask, tl.int32, 1).to(tl.int64)
    return tl.where(is_int64, (high << 32) | (low ^ (low >> 32 << 32)), low)


@triton.jit
def load_floats(x, form, index, default):
    """Returns `x[index]` as fp32, or `default` if `x` is absent. The loads of the three other types give 0."""
    kind = form & 7
    value = tl.where(form == 0, default, _load_as(x, form, index, kind == FLOAT32, tl.float32))
    value += _load_as(x, form, index, kind == BFLOAT16, tl.bfloat16).to(tl.float32)
    value += _load_as(x, form, index, kind == FLOAT16, tl.float16).to(tl.float32)
    return value + _load_as(x, form, index, kind == FLOAT64, tl.float64).to(tl.float32)
