"""The families of operations. Importing this package registers them all."""

# The commands list the operations in this order. A family comes after any whose code it uses, as VDN uses VSA's.
from tileway.ops import decode, draft, qat, vsa, vdn  # isort: skip

__all__ = ["decode", "draft", "qat", "vdn", "vsa"]
