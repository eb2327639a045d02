"""Turns the `gates` argument into modules for one model."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tileway.integrations.diffusers import checkpoints, host, settings
from tileway.integrations.diffusers.host import Wan
from tileway.integrations.gate_files import GATE, Stored, gate_weights, has_gates, read_gates

Gates = Mapping[str, Tensor] | str | os.PathLike[str]

_ORDINARY = "enable_attention speeds up a model that was not trained for VSA"


class Source(NamedTuple):
    """What `gates` stands for."""

    stored: Stored | None  # None for no gates, and empty for new ones
    settings: Mapping[str, Any]  # those that were saved with them, or else with the model


def find(gates: object, wan: Wan, *, is_alone: bool) -> Source:
    """`is_alone` says that the target has no other transformer."""
    own = settings.saved(wan.model.config)
    if gates is None:
        return Source(None, own)
    if not isinstance(gates, (Mapping, str, os.PathLike)):
        raise TypeError(
            f"gates must be a state dict, a path, a Hub name, 'auto', 'zeros' or None, got {type(gates).__name__}"
        )
    host.validate_takes_parameters(wan)
    if gates == "zeros":
        return Source({}, own)
    if any(like.is_meta for like in _likes(wan)):
        raise RuntimeError("the model is on the meta device, where gates would lose their values: load it first")

    if isinstance(gates, Mapping):
        if not is_alone:
            raise ValueError(
                "a state dict holds one transformer's gates: call enable_vsa on each of the pipeline's two"
            )
        where, stored, beside = "gates", read_gates(gates), settings.saved({})
    else:
        if gates == "auto":
            checkpoint = checkpoints.loaded_from(wan.model)
        else:
            checkpoint = checkpoints.named(gates, wan.model, wan.component, is_alone=is_alone)
        where, stored = str(checkpoint.path), read_gates(checkpoint.gate_files)
        beside = settings.saved(checkpoint.config)
    if not stored and beside.get("has_gates", True):
        raise ValueError(
            f"{where} holds no blocks.0.{GATE}.weight, nor any other layer's: {_ORDINARY}, and gates='zeros' starts "
            "to fine-tune one"
        )
    return Source(stored or None, beside or own)


def gate_modules(stored: Stored, wan: Wan, dense_layers: Collection[int]) -> dict[int, nn.Linear]:
    """Each layer's gate, not yet part of the model. Only a dense layer may be without one."""
    likes = _likes(wan)
    if not stored:
        return {layer: _zeros(like) for layer, like in enumerate(likes) if layer not in dense_layers}
    modules = {}
    for layer, weight, bias in gate_weights(stored, blocks=len(likes), width=len(likes[0]), optional=dense_layers):
        modules[layer] = gate = _zeros(likes[layer])
        with torch.no_grad():
            gate.weight.copy_(weight)
            gate.bias.copy_(bias)
    return modules


def warn_of_unused(gates: object, wan: Wan) -> None:
    """With `None` or "zeros", says when that is unlikely to be what the user wants."""
    if gates is not None and gates != "zeros":
        return
    try:
        is_gated = has_gates(checkpoints.loaded_from(wan.model).gate_files)
    except (OSError, ValueError):
        is_gated = None
    name, adapters = wan.component or "model", getattr(wan.model, "peft_config", {}).values()
    if any(GATE in (getattr(adapter, "modules_to_save", None) or ()) for adapter in adapters):
        message = f"the {name} has an adapter that could not reach its gates: call enable_vsa first, and add it after"
    elif is_gated:
        message = f"the {name}'s checkpoint has trained gates, which gates={gates!r} leaves out: pass gates='auto'"
    elif gates is None and settings.saved(wan.model.config).get("has_gates", True):
        doubt = ". If this one was, pass its checkpoint as gates" if is_gated is None else ""
        message = f"the {name} runs VSA without gates, and drops what the skipped tiles hold: {_ORDINARY}{doubt}"
    else:
        return
    warnings.warn(message, stacklevel=3)


def _likes(wan: Wan) -> list[Tensor]:
    """Neither quantisation nor layerwise casting touches a norm, so its weight has the dtype that its block uses."""
    return [block.attn1.norm_q.weight for block in wan.blocks]


def _zeros(like: Tensor) -> nn.Linear:
    # Made on the meta device, which draws no random numbers.
    gate = nn.Linear(len(like), len(like), device="meta", dtype=like.dtype).to_empty(device=like.device)
    nn.init.zeros_(gate.weight)
    nn.init.zeros_(gate.bias)
    return gate
