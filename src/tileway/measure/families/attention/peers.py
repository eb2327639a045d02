"""What `attention` is timed against. Each peer gets its inputs with the heads first, which is its own layout."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from tileway.measure.cases import Peer
from tileway.measure.dense import SDPA, sdpa_backends


def peers(device: torch.device) -> list[Peer]:
    """SDPA on each of its fast back ends, and on a GPU the 8-bit kernels of other packages."""
    theirs = [*sdpa_backends(device), *((SAGE_ATTENTION, COMFY_KITCHEN) if device.type == "cuda" else ())]
    return [replace(peer, call=partial(_tokens_first, peer)) for peer in theirs]


def _tokens_first(peer: Peer, **inputs: Tensor) -> Tensor:
    return peer.call(**inputs).transpose(1, 2)


def _sageattn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = import_module("sageattention").sageattn(q, k, v, tensor_layout="HND")
    return out


def _why_no_sageattention() -> str:
    try:
        import_module("sageattention")
    except Exception as error:  # noqa: BLE001 (another package's import can fail in any way)
        return f"sageattention cannot be used: {error}"
    return ""


def _int8_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = import_module("comfy_kitchen").int8_attention(q, k, v)
    return out


def _why_no_comfy_kitchen() -> str:
    try:
        is_available = import_module("comfy_kitchen").int8_attention_is_available()
    except Exception as error:  # noqa: BLE001 (another package's import can fail in any way)
        return f"comfy-kitchen cannot be used: {error}"
    return "" if is_available else "the extension of comfy-kitchen does not load here"


SAGE_ATTENTION = Peer("SageAttention", _sageattn, why_absent=_why_no_sageattention, arrange=SDPA.arrange, is_8_bit=True)
COMFY_KITCHEN = replace(SAGE_ATTENTION, name="comfy-kitchen", call=_int8_attention, why_absent=_why_no_comfy_kitchen)
