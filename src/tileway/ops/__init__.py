"""The families of operations. Importing this package registers them all."""

from tileway.ops import vsa

__all__ = ["vsa"]
