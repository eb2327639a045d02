"""VDN hybrid attention: softmax inside a window of frames, and a delta-rule state for everything outside it."""

from tileway.ops.vdn.branch import *  # noqa: F403
from tileway.ops.vdn.stages import *  # noqa: F403
from tileway.ops.vdn.window import *  # noqa: F403
from tileway.ops.vdn.bounds import window_bounds

__all__ = [n for n in dir() if callable(globals()[n])]
