"""What every route of sparse attention takes and gives. `reference.py` defines the result."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from tileway.ops.block_sparse.padding import Prepare, Resize, padded

BLOCK = 64
"""The most queries, and the most keys, in a block."""

REACH = 3.0
"""A key block is ranked by the score of its summary plus so many standard deviations of its keys' scores.

A summary underrates a block whose keys lie far apart, since its best keys take most of the weight. The deviation is
taken as if the keys spread evenly in all directions: `scale · |mean(q)| · radius / √dim`.
"""


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    key_mask: Tensor | None


class Layout(NamedTuple):
    """How one side's tokens fill its blocks. The first blocks hold the prefix and then the suffix, in their order.

    The ordinary tokens follow, regrouped. Hidden ones take no slot, so the ordinary blocks fill from the first on.
    """

    tokens: int
    prefix: int = 0
    suffix: int = 0

    @property
    def ordinary_tokens(self) -> int:
        return self.tokens - self.prefix - self.suffix

    @property
    def exact_blocks(self) -> int:
        return (self.prefix + self.suffix + BLOCK - 1) // BLOCK

    @property
    def ordinary_blocks(self) -> int:
        return (self.ordinary_tokens + BLOCK - 1) // BLOCK

    @property
    def blocks(self) -> int:
        return self.exact_blocks + self.ordinary_blocks


class Sparsity(NamedTuple):
    queries: Layout
    keys: Layout
    taken: int  # how many of the ordinary key blocks an ordinary query block takes
    scale: float
    allows_int8: bool
    returns_choice: bool
    dim: int  # the head size before any padding

    @property
    def reach(self) -> float:
        """What a key block's rank gains for each unit of `|mean(q)| · radius`."""
        return REACH * abs(self.scale) / math.sqrt(self.dim)


class Choice(NamedTuple):
    """Its tensors may have any strides."""

    queries: Tensor  # int32 [B, Hq, query blocks * BLOCK]: each slot's token, or -1
    keys: Tensor  # int32 [B, Hkv, key blocks * BLOCK], likewise. A hidden key is in no slot.
    mask: Tensor  # bool [B, Hq, query blocks, key blocks]


Result = tuple[Tensor, Choice | None]
"""The contiguous output, and the choice if `returns_choice`."""

Run = Callable[[Operands], Result]


class Steps(Protocol):
    def prepare_sparse(self, tensors: Operands, /, sparsity: Sparsity) -> Run:
        """The inputs are checked, not empty, and may have any strides and any head size that the route takes."""


def padded_sparse(prepare: Prepare[Operands, Sparsity, Result]) -> Prepare[Operands, Sparsity, Result]:
    """The kernels have the engine's head sizes."""

    def inputs(pad: Resize, x: Operands) -> Operands:
        return Operands(pad(x.q), pad(x.k), pad(x.v), x.key_mask)

    return padded(prepare, inputs, lambda crop, result: (crop(result[0]), result[1]))
