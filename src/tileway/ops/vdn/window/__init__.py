"""Softmax attention inside a window of frames."""

from tileway.ops.vdn.window.api import window_attention

__all__ = ["window_attention"]
