"""The `triton_long` route: the `triton` route, except that the forward masks only its last tile of keys."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from tileway.ops.qat import triton
from tileway.ops.qat.interface import Attended, Settings

quantize = triton.quantize
attend_backward = triton.attend_backward


def attend(qkv: Sequence[Tensor], settings: Settings, trains: bool) -> Attended:
    return triton.attend(qkv, settings, trains, long=True)
