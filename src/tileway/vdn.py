"""VDN hybrid attention: window attention, the linear branch, and the branch's stages."""

from tileway.ops.vdn import *  # noqa: F403
