"""The families of operations. Importing this package registers them all."""

import torch  # noqa: F401 (it comes first, so that no family is half made when `tileway._loading` sees it arrive)

# The commands list the operations in this order.
from tileway.ops import decode, draft, qat, attention, vsa, vdn  # isort: skip

__all__ = ["attention", "decode", "draft", "qat", "vdn", "vsa"]
