"""The private names of torch that an eager call uses, each with a public way to do the same more slowly.

The private names save microseconds a call. A torch that lacks one gets its fallback.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

T = TypeVar("T")
Sizes = Sequence[int | None]


def _private(path: str, fallback: T) -> T:
    try:
        found: T = attrgetter(path)(torch)
    except AttributeError:
        return fallback
    return found


def _perhaps() -> bool:
    return True


def _any_autocast() -> bool:
    return torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu")


@contextmanager
def _no_autocast() -> Iterator[None]:
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
        yield


def _stream_handle(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


current_device: Callable[[], int] = _private("_C._cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = _private("_C._cuda_getCurrentRawStream", _stream_handle)
is_any_autocast_enabled: Callable[[], bool] = _private("_C._is_any_autocast_enabled", _any_autocast)
no_autocast: Callable[[], AbstractContextManager[object]] = _private("_C._DisableAutocast", _no_autocast)
is_deterministic = _private("_C._get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled)
increment_version: Callable[[Sequence[Tensor]], None] = _private(
    "_C._increment_version", torch.autograd.graph.increment_version
)

_has_function_mode = _private("_C._is_torch_function_mode_enabled", _perhaps)
_has_transforms = _private("_C._are_functorch_transforms_active", _perhaps)
_is_tracing = _private("_C._is_tracing", _perhaps)
_knows_dual_level = _private("autograd.forward_ad._current_level", None) is not None
_dispatch_modes = _private("_C._len_torch_dispatch_stack", _perhaps) if _knows_dual_level else _perhaps
_TensorGuards: Any = _private("_C._dynamo.guards.TensorGuards", None)
_version: Any = _private("Tensor._version", None)
_base: Any = _private("Tensor._base", None)
_destroy: Any = _private("library.Library._destroy", None)


def is_forward_ad_active() -> bool:
    """Whether a `forward_ad.dual_level` is open."""
    if _knows_dual_level:
        return forward_ad._current_level >= 0
    try:
        with forward_ad.dual_level():  # Levels cannot nest.
            return False
    except RuntimeError:
        return True


def is_dispatcher_watched() -> bool:
    """Whether a tracer, a mode or a transform may want to see this call as a torch operator."""
    return bool(
        is_dynamo_compiling()
        or _dispatch_modes()
        or _has_function_mode()
        or _has_transforms()
        or _is_tracing()
        or forward_ad._current_level >= 0
    )


def version(x: Tensor) -> object:
    """A value that differs once `x` has been written in place."""
    return object() if _version is None else _version.__get__(x)


def may_be_view(x: Tensor) -> bool:
    return _base is None or _base.__get__(x) is not None


def unregister(library: torch.library.Library) -> None:
    """Removes what a library registered. Without the private method, that happens with its last reference."""
    if _destroy is not None:
        _destroy(library)


def tensor_guard(tensors: Sequence[Tensor], sizes: Sequence[Sizes], strides: Sequence[Sizes]) -> Callable[..., bool]:
    """A test that passes only tensors of the same kinds, with these sizes and strides. None allows any value.

    It is Dynamo's guard, which compares in C++. The fallback passes nothing.
    """
    if _TensorGuards is None:
        return lambda *_: False
    check: Callable[..., bool] = _TensorGuards(
        *tensors, dynamic_dims_sizes=list(map(list, sizes)), dynamic_dims_strides=list(map(list, strides))
    ).check
    return check


def allocator(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """A function that makes an empty, contiguous tensor."""
    anywhere = partial(torch.empty, shape, dtype=dtype, device=device)
    # Inductor's allocator parses no arguments and skips the dispatcher. It serves the current GPU alone, and does not
    # fill a tensor with NaN as the deterministic mode asks.
    quick: Any = _private(f"_C._dynamo.guards._empty_strided_{device.type}", None)
    if quick is None or device.type not in ("cpu", "cuda") or is_deterministic():
        return anywhere
    here, index = partial(quick, tuple(shape), torch.empty(shape, device="meta").stride(), dtype), device.index
    return here if device.type == "cpu" else lambda: here() if current_device() == index else anywhere()
