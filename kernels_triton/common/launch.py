"""The host's side of every Triton kernel."""

from __future__ import annotations

import textwrap
import traceback
from typing import Any, NamedTuple

import torch
from torch import Tensor

Strided = tuple[Tensor, int, int, int]
KINDS = ("absent", "int32", "int64", "float32", "bfloat16", "float16", "float64")
# The first compiles and loads a kernel. The second builds Triton's own C module, before the first launch of any.
_COMPILING_MODULES = ("triton.compiler", "triton.runtime.driver")


class CompileError(RuntimeError):
    """Triton could not compile or load a kernel, which therefore has not run."""


class Schedule(NamedTuple):
    """How an attention kernel runs its main loop."""

    step: int  # how many tokens one iteration gathers
    warps: int
    stages: int  # an index and the row that it names share the pipeline, so 2n + 1 stages fetch n steps ahead


def cdiv(length: int, size: int) -> int:
    return -(-length // size)


def strided(x: Tensor) -> Strided:
    """Packs a `[batch, seq, heads, dim]` tensor with aligned rows as `rows.py` reads it.

    Triton specialises an integer on being 1 or a multiple of 16. Strides in bytes are always the latter, so one
    compilation serves every layout.
    """
    size = x.element_size()
    batch, seq, head, _ = (step * size if length > 1 else 0 for length, step in zip(x.shape, x.stride(), strict=True))
    return x, batch, seq, head


def steps(x: Tensor) -> tuple[int, ...]:
    """Strides in elements, for kernels that read any layout. An axis of length 1 does not make a variant of its own."""
    *outer, last = zip(x.shape, x.stride(), strict=True)
    return *(step if length > 1 else 0 for length, step in outer), last[1] if last[0] > 1 else 1


def form(x: Tensor | None) -> int:
    """Packs the type of `x` and the stride of its last axis, in bytes, as `scalars.py` reads them."""
    if x is None:
        return 0
    step = steps(x)[-1] if x.dim() else 0
    return step * x.element_size() << 3 | KINDS.index(str(x.dtype).removeprefix("torch."))


def launch(kernel: Any, device: torch.device, programs: int, *args: object, **options: object) -> None:
    """Runs the kernel on the current stream of `device`, which need not be the current device."""
    options.setdefault("enable_fp_fusion", True)  # Triton 3.9 warns that it will stop being the default
    try:
        if device.type == "cuda":
            with torch.cuda.device(device):
                kernel[(programs,)](*args, **options)
        else:  # Triton's interpreter takes CPU tensors.
            kernel[(programs,)](*args, **options)
    except Exception as error:
        if not _is_compile_failure(error):
            raise
        raise CompileError(f"Triton cannot compile or load {kernel.__name__}: {_summary(error)}") from error


def _is_compile_failure(error: Exception) -> bool:
    """Most of Triton's errors have no type of their own, so the place where one was raised has to tell."""
    message = str(error)
    if isinstance(error, MemoryError) or ("[CUDA]" in message and "kernel image" not in message):
        return False  # A load also reports what is not the kernel's fault: full memory, a capture, an earlier crash.
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.startswith(_COMPILING_MODULES) for module in modules)


def _summary(error: BaseException) -> str:
    while error.__cause__:  # Triton wraps an error once for each function that it was compiling.
        error = error.__cause__
    message = getattr(error, "error_message", None) or error  # This one is without the listing of the source.
    return textwrap.shorten(f"{type(error).__name__}: {message}", 400)
