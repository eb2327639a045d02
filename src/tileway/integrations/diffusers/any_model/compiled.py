"""The operators through which a compiled graph reaches a layer's state when it runs, and not when it is traced.

A graph knows a layer only as one of its inputs, a CPU tensor that holds a number. So all blocks share one graph, a new
step or setting compiles nothing, and every call is counted. The operators claim to write to that tensor, which keeps
the compiler from dropping or reordering them.
"""

import uuid
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from tileway.integrations.takeover import Call
from tileway.ops import library

_objects: WeakValueDictionary[int, Any] = WeakValueDictionary()
_TAGS = (torch.Tag.cudagraph_unsafe,)  # A replay would repeat the settings of the step that was captured.


class Addressed:
    """An object that the operators can find by its `address`. A copy has an address of its own."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.address = torch.zeros(1, dtype=torch.int64, device="cpu")
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._register()

    def _register(self) -> None:
        number = uuid.uuid4().int >> 65
        with torch.inference_mode(self.address.is_inference()):
            self.address.fill_(number)
        _objects[number] = self


def _at(address: Tensor) -> Any:
    found = _objects.get(int(address))
    if found is None:
        raise RuntimeError("this graph was traced from a model under enable_attention, and cannot outlive that model")
    return found


@torch.library.custom_op("tileway::layer_attend", mutates_args=("layer",), tags=_TAGS)
def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    marker: Tensor | None,
    layer: Tensor,
    scale: float | None,
    joined: int,
    is_scattered: bool,
) -> Tensor:
    call = Call(q, k, v, None if key_mask is None else key_mask[:, None, None], scale)
    out: Tensor = _at(layer).attend(call, joined, marker, is_scattered)
    return out


@attend.register_fake
def _(q: Tensor, *_: object) -> Tensor:
    return q.new_empty(q.shape)


def _leave(layer: Tensor, reason: str) -> None:
    _at(layer).leave(reason)


# `custom_op` would advance the tensor's version, which spoils the backward of a checkpointed block that holds it.
leave = library.define("layer_leave(Tensor(a!) layer, str reason) -> ()", _leave, lambda *_: None)


@torch.library.custom_op("tileway::layers_done", mutates_args=("model",), tags=_TAGS)
def end_forward(model: Tensor, layers: list[Tensor]) -> None:
    """It takes the layers' addresses so that it runs after all their calls."""
    _at(model).end_forward()
