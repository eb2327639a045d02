"""Video sparse attention in diffusers' Wan models."""

from tileway.integrations.diffusers.api import VsaHandle, enable_vsa

__all__ = ["VsaHandle", "enable_vsa"]
