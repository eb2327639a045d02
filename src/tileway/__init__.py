"""Prebuilt attention kernels for video diffusion and LLM decoding.

Importing it loads no torch, so that `tileway --help` answers at once. The operations arrive with torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from tileway._loading import load_with_torch

if TYPE_CHECKING:
    from tileway import distributed as distributed
    from tileway import integrations as integrations
    from tileway import vdn as vdn
    from tileway.ops.attention import Blocks, attention
    from tileway.ops.decode import decode_attention, merge_attention
    from tileway.ops.draft import draft_attention, markov_logits
    from tileway.ops.qat import nvfp4_fake_quantize, qat_attention
    from tileway.ops.vsa import TileLayout, block_mean, block_sparse_attention, combine, topk_mask, vsa
    from tileway.routing import Decision, RouteError, RouteWarning, explain, use_route

__version__ = "0.2.0"

__all__ = [
    "Blocks",
    "Decision",
    "RouteError",
    "RouteWarning",
    "TileLayout",
    "attention",
    "block_mean",
    "block_sparse_attention",
    "combine",
    "decode_attention",
    "draft_attention",
    "explain",
    "markov_logits",
    "merge_attention",
    "nvfp4_fake_quantize",
    "qat_attention",
    "topk_mask",
    "use_route",
    "vsa",
]
_MODULES = ("distributed", "integrations", "vdn")


def __getattr__(name: str) -> object:
    if name in _MODULES:
        return import_module(f"tileway.{name}")
    if name not in __all__:
        raise AttributeError(f"module 'tileway' has no attribute {name!r}")
    # Importing the operations registers them, and the selector must know them all to judge an override.
    families = [f"tileway.ops.{family}" for family in import_module("tileway.ops").__all__]
    for package in map(import_module, (*families, "tileway.routing")):
        globals().update({public: getattr(package, public) for public in package.__all__ if public in __all__})
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_MODULES})


load_with_torch()
