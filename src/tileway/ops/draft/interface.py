"""The steps that a route provides. `reference.py` defines them; `triton.py` and `cubin.py` match it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor


class Attention(NamedTuple):
    """Checked and not empty, with any strides. Indices are int32 or int64."""

    q: Tensor
    ring: Tensor
    positions: Tensor
    slots: Tensor
    lo: Tensor
    last: Tensor
    block: Tensor
    sinks: Tensor
    out: Tensor


class Markov(NamedTuple):
    """Likewise. `out` may be `base`."""

    base: Tensor
    prev: Tensor
    embed: Tensor
    weight: Tensor
    out: Tensor


class Steps(Protocol):
    """Each returns what fills `out` for any tensors of these shapes, strides, dtypes, device and alignment.

    That holds on to no tensor. Callers keep it, so that a repeated call costs little more than its launch.
    """

    def prepare_attention(self, tensors: Attention, scale: float) -> Callable[[Attention], None]: ...

    def prepare_markov(self, tensors: Markov) -> Callable[[Markov], None]: ...
