"""The stages of the linear branch, one kernel each."""

from tileway.ops.vdn.stages.api import (
    frame_stats_prep,
    gather_linear_state,
    linear_epilogue,
    silu_l2norm,
    temporal_conv_act,
)

__all__ = ["frame_stats_prep", "gather_linear_state", "linear_epilogue", "silu_l2norm", "temporal_conv_act"]
