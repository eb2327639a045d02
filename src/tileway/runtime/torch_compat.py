"""Every private name of torch that tileway uses, each with a public way to do the same more slowly.

The private names save microseconds a call. A torch that lacks one gets its fallback. Those at the end have none: they
steer `torch.compile` around its mistakes with operators that write.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from operator import add, attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.proxy_tensor import ProxyTorchDispatchMode, get_proxy_slot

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


def when_functionalized(operator: Any, library: torch.library.Library, rewrite: Callable[..., bool]) -> None:
    """Lets `rewrite` trace other calls in place of an operator that returns nothing. It returns whether it did.

    `torch.compile` functionalizes after Dynamo, where storages and offsets can be seen. Export keeps the operator.
    """

    def rule(mode: Any, _: object, types: Any, args: Any, kwargs: Any) -> Any:
        with mode:
            if not mode.export and rewrite(*args):
                return None
        return mode.__torch_dispatch__(operator, types, args, kwargs)

    torch.library.register_torch_dispatch(operator, FunctionalTensorMode, rule, lib=library)


def functional_base(x: Tensor) -> Tensor:
    """The tensor of the graph that `x` is a view of, or else `x`. The search ends at a view that changes the dtype."""
    base: Tensor | None = getattr(x, "_inference_mode_base", None) if torch.is_inference_mode_enabled() else x._base
    return x if base is None or base.dtype != x.dtype else base


def is_functional_view(x: Tensor) -> bool:
    """Whether the graph made `x` as a view of another tensor."""
    return isinstance(x, FunctionalTensor) and not x.is_base_tensor()


def share_functional_storage(x: Tensor, y: Tensor) -> bool:
    first, second = (
        torch._from_functional_tensor(each.elem) if isinstance(each, FunctionalTensor) else each for each in (x, y)
    )
    return _storage_id(first) == _storage_id(second)


def written_arguments(operator: Any) -> dict[int, str]:
    """The names of the arguments that an operator writes, by their places."""
    return {place: each.name for place, each in enumerate(operator._schema.arguments) if each.alias_info}


def refuse_wrong_copies(operator: Any, library: torch.library.Library) -> None:
    """Raises where Inductor would give the operator a copy of the wrong memory to write.

    Inductor copies a written input if it cannot write it in place. Before torch 2.13 that copy counts the input's
    storage offset twice. Only Inductor may trace this operator bare, and its arguments are then placeholders or copies.
    """

    def rule(mode: Any, _: object, types: Any, args: Any, kwargs: Any) -> Any:
        for place, name in written_arguments(operator).items():
            x = args[place]
            if x is not None and get_proxy_slot(x, mode.tracer).proxy.node.op != "placeholder" and x.storage_offset():
                raise RuntimeError(
                    f"Inductor cannot write {name} in place here, and in torch {torch.__version__} it would copy the "
                    f"wrong memory, because {name} comes from an input that starts inside a larger buffer. Pass the "
                    "whole buffer to the compiled function and take the views inside it, or use torch 2.13 or later"
                )
        return mode.__torch_dispatch__(operator, types, args, kwargs)

    if torch.__version__ < "2.13":
        torch.library.register_torch_dispatch(operator, ProxyTorchDispatchMode, rule, lib=library)


def guard_offsets(*written: Tensor) -> None:
    """Under Dynamo, ties the graph to the storage offsets of overlapping inputs, if these tensors are in their storage.

    Torch replaces such inputs by views of their base at the offsets that it traced, but neither guards on those offsets
    nor keys its disk cache by them. A call with another layer's slices would write the first layer's.
    """
    if is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        for x in written:  # noqa: B007
            comptime(_guard_offsets_around_x)


def _guard_offsets_around_x(context: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import TensorProperty, TensorPropertySource

    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    storage = _storage_id(context.get_local("x").as_fake())
    inputs = (node.meta["grapharg"] for node in output.root_tracer.graph.find_nodes(op="placeholder"))
    sharing = [each for each in inputs if each.fake_tensor is not None and _storage_id(each.fake_tensor) == storage]
    if output.export or storage is None or len(sharing) < 2:
        return
    guards: Any = torch._C._dynamo.guards
    for place in sorted(guards.compute_overlapping_tensors([each.example for each in sharing], symbolic=False)):
        offset = TensorPropertySource(sharing[place].source, TensorProperty.STORAGE_OFFSET)
        install_guard(offset.make_guard(GuardBuilder.EQUALS_MATCH))
        # This node does nothing, but the disk cache's key includes the graph's code.
        context.graph().call_function(add, (sharing[place].example.storage_offset(), 0))


def _storage_id(x: Tensor) -> int | None:
    return int(x.untyped_storage()._cdata) if torch._C._has_storage(x) else None
