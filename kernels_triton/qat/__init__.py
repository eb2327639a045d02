"""Attention for quantisation-aware training in NVFP4."""
