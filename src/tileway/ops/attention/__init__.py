"""Attention for any diffusion transformer, with optional 8-bit products and optional sparsity."""

from tileway.ops.attention.api import attention
from tileway.ops.attention.blocks import Blocks

__all__ = ["Blocks", "attention"]
