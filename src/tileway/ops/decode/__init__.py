"""Attention of a few new tokens against a KV cache."""

from tileway.ops.decode.api import decode_attention, merge_attention

__all__ = ["decode_attention", "merge_attention"]
