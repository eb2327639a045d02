"""Mends Triton's interpreter, which multiplies the bits of bf16 values and rounds bf16 and fp8 casts wrongly."""

from dataclasses import replace
from functools import cache
from operator import index

import numpy as np
import torch


@cache
def patch():
    """Call it once TRITON_INTERPRET is set: it imports Triton."""
    import triton.language as tl
    from triton.runtime import interpreter
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    narrow = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e5": torch.float8_e5m2}
    cast = InterpreterBuilder.cast_impl

    def widened(x):
        if x.dtype.scalar.name not in narrow:
            return x
        return TensorHandle(torch.tensor(x.data.copy()).view(narrow[x.dtype.scalar.name]).float().numpy(), tl.float32)

    def rounded(self, x, dtype, _rounding=None):
        if dtype.scalar.name not in narrow:
            return cast(self, widened(x), dtype)
        target, values = narrow[dtype.scalar.name], torch.tensor(widened(x).data.astype(np.float32))
        if target.itemsize == 1:  # a GPU saturates fp8
            values = values.clamp(torch.finfo(target).min, torch.finfo(target).max)
        bits = values.to(target).view(torch.uint8 if target.itemsize == 1 else torch.int16)
        return TensorHandle(bits.numpy().view(interpreter._get_np_dtype(dtype.scalar)), dtype.scalar)

    def dot(_self, a, b, total, *_):
        # Not matmul: its threads cost far more than these small products do.
        a, b = (widened(x).data.astype(total.data.dtype) for x in (a, b))
        return TensorHandle(np.einsum("...ik,...kj", a, b) + total.data, total.dtype.scalar)

    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = rounded
    InterpreterBuilder.create_dot = dot
    _keep_masks_boolean()
    _patch_language_once_a_launch()
    _skip_idle_work()


def _keep_masks_boolean():
    """A comparison gets its operands' type, so a scalar's becomes an integer mask, which Triton 3.9 refuses."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    binary = InterpreterBuilder.binary_op

    def typed(self, lhs, rhs, op):
        result = binary(self, lhs, rhs, op)
        return TensorHandle(result.data, tl.int1) if result.data.dtype == np.bool_ else result

    InterpreterBuilder.binary_op = typed


def _patch_language_once_a_launch():
    """The interpreter does it again for every call of a device function, which takes a third of its time."""
    from triton.runtime import interpreter

    patch_language, launch, seen = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_new_module(fn):
        if fn.__module__ in seen:
            return None
        seen.add(fn.__module__)
        return patch_language(fn)

    def launch_afresh(*args, **kwargs):
        seen.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_new_module, launch_afresh


def _skip_idle_work():
    """These take a third of the interpreter's time, and change no result."""
    import triton.language as tl
    from triton.runtime import interpreter

    # It repeats each 32-bit sum and product in 64 bits, for an assertion that it drops unless `debug` is set.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It builds its table of NumPy's types anew for each operation.
    look_up, known = interpreter._get_np_dtype, {}

    def numpy_dtype(dtype):
        if dtype.scalar.name not in known:
            known[dtype.scalar.name] = look_up(dtype)
        return known[dtype.scalar.name]

    interpreter._get_np_dtype = numpy_dtype

    # It validates and names the type of every intermediate value, though a kernel has only a few types.
    initialize, built = tl.block_type.__init__, {}

    def block_type(self, element_ty, shape):
        key = element_ty.name, *map(index, shape)
        if key not in built:
            initialize(self, element_ty, shape)
            built[key] = vars(self).copy()
        vars(self).update(built[key])

    tl.block_type.__init__ = block_type


def chain_dots(monkeypatch):
    """Makes `tl.dot` add 16 terms at a time, in order, as tensor cores do. It is too slow to be the default."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    whole = InterpreterBuilder.create_dot

    def chained(self, a, b, total, *_):
        for start in range(0, a.data.shape[-1], 16):
            terms = slice(start, start + 16)
            left, right = (TensorHandle(x.copy(), a.dtype) for x in (a.data[:, terms], b.data[terms]))
            total = whole(self, left, right, total)
        return total

    monkeypatch.setattr(InterpreterBuilder, "create_dot", chained)
