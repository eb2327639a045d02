"""Argument checks that every family shares. They read no tensor's values, so torch.compile traces them."""

from __future__ import annotations

import numbers
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tileway.runtime.torch_compat import is_any_autocast_enabled

FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)
PRECISIONS = ("full", "int8")


def integer(name: str, value: Any, *, least: int) -> int:
    """A Python or NumPy integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    result = value if isinstance(value, (int, torch.SymInt)) else int(value)
    if result < least:
        raise ValueError(f"{name} must be at least {least}, got {result}")
    return result  # type: ignore[return-value]  # a SymInt stands for an int while tracing


def integers(name: str, values: Any, *, least: int, length: int | None = None) -> tuple[int, ...]:
    if not isinstance(values, (tuple, list)):
        raise TypeError(f"{name} must be a tuple or list of integers, got {type(values).__name__}")
    if length is not None and len(values) != length:
        raise ValueError(f"{name} must hold {length} integers, got {tuple(values)}")
    return tuple(integer(f"each entry of {name}", value, least=least) for value in values)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, got {type(value).__name__}")
    return value


def number(name: str, value: Any, *, least: float | None = None) -> float:
    """A finite real number."""
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}")
    result = float(value) if not isinstance(value, int) or abs(value) < 1 << 1023 else float("inf")
    if not -float("inf") < result < float("inf"):
        raise ValueError(f"{name} must be finite, got {result}")
    if least is not None and result < least:
        raise ValueError(f"{name} must be at least {least}, got {result}")
    return result


def share(name: str, value: Any, *, allows_one: bool = True) -> float:
    """A number from 0 to 1."""
    result = number(name, value)
    if not (0 <= result <= 1 if allows_one else 0 <= result < 1):
        raise ValueError(f"{name} must lie in {'[0, 1]' if allows_one else '[0, 1)'}, got {result}")
    return result


def tensor(name: str, value: Any, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join([str(dtype) for dtype in dtypes])}, got {value.dtype}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device} like the other tensors, got {value.device}")
    return value


def activation(name: str, value: Any, like: Tensor | None = None) -> Tensor:
    """A floating-point `[batch, seq, heads, dim]` tensor, with the dtype and device of `like`."""
    x = tensor(name, value, FLOATS) if like is None else tensor(name, value, (like.dtype,), like.device)
    if x.dim() != 4 or x.shape[3] == 0:
        raise ValueError(f"{name} must be [batch, seq, heads, dim] with dim > 0, got shape {tuple(x.shape)}")
    return x


def shape(name: str, x: Tensor, expected: tuple[int, ...], meaning: str) -> None:
    if tuple(x.shape) != tuple(expected):
        raise ValueError(f"{name} must have shape {tuple(expected)} ({meaning}), got {tuple(x.shape)}")


def shaped(
    name: str, value: Any, dtypes: tuple[torch.dtype, ...], like: Tensor, expected: tuple[int, ...], meaning: str
) -> Tensor:
    """A tensor of this shape on the device of `like`."""
    x = tensor(name, value, dtypes, like.device)
    shape(name, x, expected, meaning)
    return x


def with_axes(name: str, x: Tensor, *axes: str) -> Tensor:
    if x.dim() != len(axes):
        raise ValueError(f"{name} must be [{', '.join(axes)}], got shape {tuple(x.shape)}")
    return x


def exact(dtype: torch.dtype) -> tuple[torch.dtype, ...]:
    """The dtypes of an argument that 16 bits would spoil, beside activations of `dtype`."""
    return (torch.float32, dtype) if dtype == torch.float64 else (torch.float32,)


def qkv(q: Any, k: Any, v: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Attention's operands after autocast. The keys may differ from the queries in length alone."""
    q = activation("q", autocast(q))
    k, v = activation("k", autocast(k), q), activation("v", autocast(v), q)
    shape("k", k, (q.shape[0], k.shape[1], q.shape[2], q.shape[3]), "q's batch, heads and dim")
    shape("v", v, k.shape, "k's shape")
    return q, k, v


def scale(value: Any, q: Tensor) -> float:
    return float(q.shape[-1] ** -0.5) if value is None else number("scale", value)


def autocast(x: Any) -> Any:
    """`x` as scaled_dot_product_attention would see it under the current autocast state."""
    if not isinstance(x, Tensor) or x.dtype not in FLOATS[:3] or x.device.type not in ("cuda", "cpu"):
        return x
    return x.to(torch.get_autocast_dtype(x.device.type)) if torch.is_autocast_enabled(x.device.type) else x


def under_autocast(*values: Any) -> tuple[Any, ...]:
    """`autocast` of each. A public function calls it first, so that its plan sees the tensors that the kernels get."""
    if is_dynamo_compiling() or is_any_autocast_enabled():
        return tuple([autocast(x) for x in values])
    return values


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join([repr(each) for each in choices])}, got {value!r}")
    return value


def no_gradients(operation: str, **tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x is not None and x.requires_grad and torch.is_grad_enabled():
            raise RuntimeError(
                f"{operation} is inference only, but {name} requires grad: call it under torch.no_grad(), or detach"
            )


def out(value: Any, like: Tensor, expected: tuple[int, ...]) -> Tensor | None:
    """Where the caller wants a result of this shape and of the dtype of `like`, if anywhere."""
    if value is None:
        return None
    return writable("out", shaped("out", value, (like.dtype,), like, expected, "the result's"))


def writable(name: str, x: Tensor) -> Tensor:
    for length, stride in zip(x.shape, x.stride(), strict=True):
        if stride == 0 and length > 1 and x.numel() > 0:
            raise ValueError(
                f"{name} must have memory for each element, got an expanded tensor with strides {x.stride()}"
            )
    return x
