"""VDN hybrid attention: softmax inside a window of frames, and a delta-rule state for everything outside it."""

from tileway.ops.vdn.bounds import window_bounds
from tileway.ops.vdn.branch import linear_branch, text_state
from tileway.ops.vdn.stages import (
    frame_stats_prep,
    gather_linear_state,
    linear_epilogue,
    silu_l2norm,
    temporal_conv_act,
)
from tileway.ops.vdn.window import window_attention

__all__ = [
    "frame_stats_prep",
    "gather_linear_state",
    "linear_branch",
    "linear_epilogue",
    "silu_l2norm",
    "temporal_conv_act",
    "text_state",
    "window_attention",
    "window_bounds",
]
