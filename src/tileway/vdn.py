"""VDN hybrid attention: window attention, the linear branch, and the branch's stages."""

from tileway.ops.vdn import (
    frame_stats_prep,
    gather_linear_state,
    linear_branch,
    linear_epilogue,
    silu_l2norm,
    temporal_conv_act,
    text_state,
    window_attention,
    window_bounds,
)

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
