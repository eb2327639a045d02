"""The families of operations. Importing this package registers them all."""

from tileway.ops import decode, draft, qat, vdn, vsa

__all__ = ["decode", "draft", "qat", "vdn", "vsa"]
