"""Attention for 4-bit quantisation-aware training."""

from tileway.ops.qat.api import nvfp4_fake_quantize, qat_attention

__all__ = ["nvfp4_fake_quantize", "qat_attention"]
