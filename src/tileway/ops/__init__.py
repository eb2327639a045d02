"""The families of operations. Importing this package registers them all."""

from tileway.ops import qat, vsa

__all__ = ["qat", "vsa"]
