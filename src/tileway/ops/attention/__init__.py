"""Dense attention for any diffusion transformer, with optional 8-bit products."""

from tileway.ops.attention.api import attention

__all__ = ["attention"]
