"""What `attention` is timed against. Each peer gets its inputs in its own layout."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

import tileway
from tileway.measure.cases import Peer
from tileway.measure.dense import SDPA, sdpa_backends
from tileway.measure.site import default_device

SOL_ATTN = "comfy-kitchen sol_attn"
REGROUPED_SOL_ATTN = "comfy-kitchen regrouped"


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


def sol_attn_peers(sparsity: float, head_dim: int, *, is_self_attention: bool = True) -> list[Peer]:
    """comfy-kitchen's Sol-Attn with the same share of key blocks: on runs of tokens, and regrouped by content.

    It always multiplies in INT8, but it competes with our full precision too, since it is what users would run instead.
    """
    call, why_absent = (
        partial(_sol_attn, topk_ratio=1 - sparsity),
        partial(_why_no_sol_attn, head_dim, is_self_attention),
    )
    return [
        Peer(SOL_ATTN, call, why_absent=why_absent, approximates=True),
        Peer(REGROUPED_SOL_ATTN, partial(call, key_order_from=0), why_absent=why_absent, approximates=True),
    ]


def _sol_attn(q: Tensor, k: Tensor, v: Tensor, **options: float) -> Tensor:
    out: Tensor = import_module("comfy_kitchen").sol_attn(q, k, v, **options)
    return out


def _why_no_sol_attn(head_dim: int, is_self_attention: bool) -> str:
    if not is_self_attention:
        return "it is timed only where q, k and v have one shape"
    try:
        is_available = import_module("comfy_kitchen").sol_attn_is_available(default_device(), head_dim)
    except Exception as error:  # noqa: BLE001 (another package's import can fail in any way)
        return f"comfy-kitchen cannot be used: {error}"
    return "" if is_available else f"comfy-kitchen has no kernel for head size {head_dim} on this device"


def our_dense_attention() -> list[Peer]:
    """`attention` with no sparsity on its default route, in both precisions."""
    full = Peer("dense tileway", tileway.attention, yardstick=True)
    return [full, replace(full, name="dense tileway int8", call=partial(full.call, precision="int8"), is_8_bit=True)]


SAGE_ATTENTION = Peer("SageAttention", _sageattn, why_absent=_why_no_sageattention, arrange=SDPA.arrange, is_8_bit=True)
COMFY_KITCHEN = replace(SAGE_ATTENTION, name="comfy-kitchen", call=_int8_attention, why_absent=_why_no_comfy_kitchen)
