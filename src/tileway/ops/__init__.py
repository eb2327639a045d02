"""The families of operations. Importing this package registers them all."""

from tileway.ops import decode, draft, qat, vsa

__all__ = ["decode", "draft", "qat", "vsa"]
