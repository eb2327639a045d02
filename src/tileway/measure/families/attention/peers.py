"""What `attention` is timed against. Each peer gets its inputs in its own layout."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

import tileway
from tileway.measure.cases import Peer
from tileway.measure.dense import SDPA, sdpa_backends
from tileway.measure.peers import why_unusable
from tileway.measure.site import default_device

SOL_ATTN = "comfy-kitchen sol_attn"
REGROUPED_SOL_ATTN = "comfy-kitchen regrouped"


def peers(device: torch.device) -> list[Peer]:
    """SDPA on each of its fast back ends, and on a GPU the kernels of other packages."""
    sdpa = [_tokens_first(peer) for peer in sdpa_backends(device)]
    return [*sdpa, FLASH_ATTENTION_4, SAGE_ATTENTION, COMFY_KITCHEN] if device.type == "cuda" else sdpa


def _tokens_first(peer: Peer) -> Peer:
    """The peer takes its inputs heads first, and its output is viewed in our layout."""
    return replace(peer, call=partial(_transposed, peer), arrange=SDPA.arrange)


def _transposed(peer: Peer, **inputs: Tensor) -> Tensor:
    return peer.call(**inputs).transpose(1, 2)


def _flash_attention_4(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = import_module("flash_attn.cute").flash_attn_func(q, k, v)[0]
    return out


def _sageattn(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = import_module("sageattention").sageattn(q, k, v, tensor_layout="HND")
    return out


def _int8_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    out: Tensor = import_module("comfy_kitchen").int8_attention(q, k, v)
    return out


def _lacks_int8_attention(kitchen: ModuleType) -> str:
    return "" if kitchen.int8_attention_is_available() else "the extension of comfy-kitchen does not load here"


def sol_attn_peers(sparsity: float, head_dim: int, *, is_self_attention: bool = True) -> list[Peer]:
    """comfy-kitchen's Sol-Attn with the same share of key blocks: on runs of tokens, and regrouped by content.

    It always multiplies in INT8, but it competes with our full precision too, since it is what users would run instead.
    """
    call = partial(_sol_attn, topk_ratio=1 - sparsity)
    why_absent = partial(_why_no_comfy_kitchen, partial(_lacks_sol_attn, head_dim, is_self_attention))
    caveat = "chooses other blocks than we do, and always multiplies in INT8"
    on_runs = Peer(SOL_ATTN, call, why_absent=why_absent, approximates=True, caveat=caveat)
    return [on_runs, replace(on_runs, name=REGROUPED_SOL_ATTN, call=partial(call, key_order_from=0))]


def _sol_attn(q: Tensor, k: Tensor, v: Tensor, **options: float) -> Tensor:
    out: Tensor = import_module("comfy_kitchen").sol_attn(q, k, v, **options)
    return out


def _lacks_sol_attn(head_dim: int, is_self_attention: bool, kitchen: ModuleType) -> str:
    if not is_self_attention:
        return "it is timed only where q, k and v have one shape"
    is_available = kitchen.sol_attn_is_available(default_device(), head_dim)
    return "" if is_available else f"comfy-kitchen has no kernel for head size {head_dim} on this device"


def sparge_attn(sparsity: float) -> Peer:
    """SpargeAttn with the same share of key blocks. Like Sol-Attn, it competes with both our precisions."""
    call = partial(_sparge_attn, topk=1 - sparsity)
    why_absent = partial(why_unusable, "SpargeAttn", "spas_sage_attn")
    caveat = "chooses other blocks than we do, drops the rest, and always multiplies in 8 bits"
    return _tokens_first(Peer("SpargeAttn", call, why_absent=why_absent, approximates=True, caveat=caveat))


def _sparge_attn(q: Tensor, k: Tensor, v: Tensor, topk: float) -> Tensor:
    out: Tensor = import_module("spas_sage_attn").spas_sage2_attn_meansim_topk_cuda(q, k, v, topk=topk)
    return out


def our_dense_attention() -> list[Peer]:
    """`attention` with no sparsity on its default route, in both precisions."""
    full = Peer("dense tileway", tileway.attention, yardstick=True)
    return [full, replace(full, name="dense tileway int8", call=partial(full.call, precision="int8"), is_8_bit=True)]


_why_no_comfy_kitchen = partial(why_unusable, "comfy-kitchen", "comfy_kitchen")
_why_no_int8_attention = partial(_why_no_comfy_kitchen, _lacks_int8_attention)
_why_no_sageattention = partial(why_unusable, "sageattention", "sageattention")
_why_no_flash_attention_4 = partial(why_unusable, "flash-attn-4", "flash_attn.cute")

FLASH_ATTENTION_4 = Peer("FlashAttention-4", _flash_attention_4, why_absent=_why_no_flash_attention_4)
SAGE_ATTENTION = _tokens_first(Peer("SageAttention", _sageattn, why_absent=_why_no_sageattention, is_8_bit=True))
COMFY_KITCHEN = _tokens_first(Peer("comfy-kitchen", _int8_attention, why_absent=_why_no_int8_attention, is_8_bit=True))
