"""tileway's attention in diffusers' models."""

from typing import TYPE_CHECKING

from tileway.integrations.diffusers.any_model import AttentionHandle, attention_handle, enable_attention
from tileway.integrations.diffusers.api import VsaHandle, enable_vsa, trained_for_vsa, vsa_handle

if TYPE_CHECKING:
    from tileway.integrations.diffusers.scheduler import FastWanScheduler

__all__ = [
    "AttentionHandle",
    "FastWanScheduler",
    "VsaHandle",
    "attention_handle",
    "enable_attention",
    "enable_vsa",
    "trained_for_vsa",
    "vsa_handle",
]


def __getattr__(name: str) -> object:
    if name != "FastWanScheduler":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tileway.integrations.diffusers.scheduler import FastWanScheduler  # Its base classes are diffusers'.

    return FastWanScheduler
