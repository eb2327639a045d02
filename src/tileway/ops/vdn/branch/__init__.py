"""The linear branch as one trainable layer."""

from tileway.ops.vdn.branch.api import linear_branch, text_state

__all__ = ["linear_branch", "text_state"]
