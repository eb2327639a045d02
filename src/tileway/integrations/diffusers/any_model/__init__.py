"""`tileway.attention` in any of diffusers' transformers."""

from tileway.integrations.diffusers.any_model.api import AttentionHandle, attention_handle, enable_attention

__all__ = ["AttentionHandle", "attention_handle", "enable_attention"]
