"""The `triton` route: each step of `reference.py` as launches of the kernels in `kernels_triton/vdn`."""

from tileway.ops.vdn.branch.triton.activation import features, features_backward
from tileway.ops.vdn.branch.triton.readout import recall, recall_backward
from tileway.ops.vdn.branch.triton.solve import transitions, transitions_backward

__all__ = ["features", "features_backward", "recall", "recall_backward", "transitions", "transitions_backward"]
