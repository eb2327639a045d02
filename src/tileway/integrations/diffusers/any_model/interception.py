"""Hands the `scaled_dot_product_attention` calls of one layer to its `Layer`, whatever its processor is.

The layer becomes an instance of a subclass that runs it under a torch function mode. Offloading, caches and
`set_attn_processor` replace a layer's `forward` or its processor, and put them back in any order, but leave its class.
The mode belongs to one thread and ends with the call, so nothing else in the process sees it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from tileway.integrations import takeover
from tileway.integrations.diffusers.any_model import compiled
from tileway.integrations.diffusers.any_model.state import NO_SDPA, Layer, by_name
from tileway.integrations.diffusers.any_model.text import UNLISTED
from tileway.integrations.diffusers.processor import VsaProcessor
from tileway.integrations.takeover.calls import PROMPT_TOKENS
from tileway.ops.validate import under_autocast

_LAYER = "_tileway_layer"
_SDPA_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def layer_of(module: nn.Module) -> Layer | None:
    return vars(module).get(_LAYER)


def watch(module: nn.Module, layer: Layer) -> None:
    setattr(module, _LAYER, layer)
    if not hasattr(module, "_tileway_base"):
        base: Any = type(module)
        module.__class__ = _watched(base)


def unwatch(module: nn.Module) -> None:
    """A class that has been put on top of ours since, as by FSDP, stays. Without its layer, ours does nothing."""
    delattr(module, _LAYER)
    module.__class__ = vars(type(module)).get("_tileway_base", type(module))


@cache
def _watched(base: Any) -> Any:
    class Watched(base):  # type: ignore[misc]
        _tileway_base = base
        _tileway_layer: Layer | None = None

        def __call__(self, *args: Any, **kwargs: Any) -> Any:
            layer, processor = self._tileway_layer, getattr(self, "processor", None)
            if layer is None:
                return super().__call__(*args, **kwargs)
            if (reason := _obstacle_to_watching(processor)) is not None:
                _leave(layer, reason)
                return super().__call__(*args, **kwargs)
            is_sharded = getattr(processor, "_parallel_config", None) is not None
            mode = _Mode(layer, by_name(layer.parameters, args, kwargs), is_sharded)
            with mode:
                out = super().__call__(*args, **kwargs)
            if not mode.has_attended:
                _leave(layer, NO_SDPA)
            return out

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return _new_watched, (base,), self.__getstate__()

    Watched.__name__, Watched.__qualname__, Watched.__module__ = base.__name__, base.__qualname__, base.__module__
    return Watched


def _new_watched(base: Any) -> Any:
    return object.__new__(_watched(base))


def _obstacle_to_watching(processor: object) -> str | None:
    if isinstance(processor, VsaProcessor):
        return "enable_vsa runs this layer"
    # Dynamo cannot enter a mode inside a checkpointed block.
    return "gradients" if is_dynamo_compiling() and torch.is_grad_enabled() else None


def _leave(layer: Layer, reason: str) -> None:
    if is_dynamo_compiling():
        compiled.leave(layer.address, reason)
    else:
        layer.leave(reason)


def _length(x: object) -> int | None:
    return x.shape[1] if isinstance(x, Tensor) and x.dim() == 3 else None


class _Mode(TorchFunctionMode):
    """One call of a layer."""

    def __init__(self, layer: Layer, given: dict[str, Any], is_sharded: bool) -> None:
        super().__init__()
        self.layer, self.is_sharded, self.masks_queries = layer, is_sharded, layer.model.text.masks_queries
        self.tokens, self.text = _length(given.get("hidden_states")), _length(given.get("encoder_hidden_states"))
        self.is_recording = torch.is_grad_enabled()
        self.has_attended = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention:
            self.has_attended = True
            out = self._attend(by_name(_SDPA_PARAMETERS, args, kwargs))
        elif self.masks_queries:
            out = _without_query_mask(func, args)
        else:
            out = None
        if out is not None:
            return out
        if is_dynamo_compiling() and func is Tensor.unflatten:  # Dynamo would step into this wrapper, and fail there.
            func = torch.unflatten
        return func(*args, **kwargs)

    def _attend(self, given: dict[str, Any]) -> Tensor | None:
        """The result in SDPA's layout, or None if the call stays with the host."""
        layer, tensors = self.layer, [given[name] for name in _SDPA_PARAMETERS[:3]]
        if any(x.dim() != 4 or x.is_nested for x in tensors):
            _leave(layer, "q, k and v are not [batch, heads, seq, dim]")
            return None
        q, k, v = (x.transpose(1, 2) for x in tensors)
        dropout, is_causal = given.get("dropout_p", 0.0), given.get("is_causal", False)
        call = takeover.Call(q, k, v, given.get("attn_mask"), given.get("scale"), dropout, is_causal)
        reason = takeover.obstacle(call, layer.model.control.settings.min_tokens) or self._obstacle(call)
        if reason is not None:
            _leave(layer, reason)
            return None

        q, k, v = under_autocast(q, k, v)
        is_joined = self.tokens is not None and self.text is not None
        joined = max(q.shape[1] - self.tokens, 0) if is_joined else 0
        is_scattered = self.is_sharded and (is_joined or bool(layer.model.text.length_from))
        marker = layer.model.marker
        out: Tensor
        if is_dynamo_compiling():
            out = compiled.attend(q, k, v, call.key_mask(), marker, layer.address, call.scale, joined, is_scattered)
        else:
            out = layer.attend(call._replace(q=q, k=k, v=v), joined, marker, is_scattered)
        return out.transpose(1, 2)

    def _obstacle(self, call: takeover.Call) -> str | None:
        """What only the layer's own call shows."""
        if self.is_recording and not torch.is_grad_enabled():  # It is inside an autograd function, as Ulysses' is.
            return "gradients"
        is_unlisted = self.layer.model.text == UNLISTED
        if is_unlisted and self.text is not None and call.k.shape[1] == self.text < PROMPT_TOKENS:
            return "cross-attention"  # to a prompt that happens to be as long as the video
        return None


def _without_query_mask(func: Callable[..., Any], args: tuple[Any, ...]) -> Tensor | None:
    """Keeps `keys.repeat(1, 1, seq, 1) & keys.repeat(1, 1, seq, 1).mT` a view of the key mask. Otherwise None.

    That square mask would take gigabytes and longer to write than sparse attention takes to run.
    """
    name = getattr(func, "__name__", "")
    if name not in ("repeat", "__and__", "bitwise_and") or args[0].dtype != torch.bool or args[0].dim() != 4:
        return None
    mask: Tensor = args[0]
    if name == "repeat":
        is_square = mask.shape[2] == 1 and tuple(args[1:]) == (1, 1, mask.shape[3], 1)
        return mask.expand(-1, -1, mask.shape[3], -1) if is_square else None
    other = args[1]
    is_of_queries = isinstance(other, Tensor) and other.shape == mask.shape and other.stride(3) == 0
    return mask if is_of_queries and mask.stride(2) == 0 else None
