"""The steps that every implementation of the engine provides. `reference.py` defines them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tileway.ops.block_sparse.tiling import Tiling


class Regrouped(NamedTuple):
    """Blocks that differ from head to head, with summaries of the key blocks: see summaries.cuh. Only cubins take them.

    Both tilings are whole blocks of slots, and the first key blocks hold the summaries. An 8-bit forward takes the
    caller's k and v. A 16-bit forward takes copies in the order of the slots, summaries included, so there a slot's
    row is its own number in every head.
    """

    queries: Tensor  # int32 [B, H, slots]: each slot's token, or -1
    keys: Tensor  # int32 [B, KV heads, slots], or [B, slots] for copies: each slot's row of k and v, or -1
    log_sizes: Tensor  # fp32 [B, slots]: of each summary's block
    summaries: tuple[Tensor, Tensor]  # of k and of v; in 8 bits, each is contiguous [B, summaries, KV heads, D]


class Summaries(NamedTuple):
    """What a plan knows of `Regrouped`."""

    groups: int  # of 64 summaries
    first_tile: int  # that of the first summary's block


class Mask(NamedTuple):
    """Which keys each query sees. With no `bits`, that is all of them."""

    bits: Tensor | None = None  # contiguous [B or 1, H or 1, query tiles, words]: see masks.py
    sizes: Tensor | None = None  # int32 [key tiles]: only so many keys of each tile exist. It needs `bits`.
    counts: Tensor | None = None  # int32, of the bits in each row; given when some rows are far longer than others
    keys: Tensor | None = None  # bool [B or 1, keys]: a false key does not exist. Only for a forward without `bits`.
    regrouped: Regrouped | None = None  # Only for a forward with `bits`.


class Settings(NamedTuple):
    queries: Tiling
    keys: Tiling
    scale: float
    gate_number: float = 0.0  # It stands for a gate that is None.
    ungated: torch.dtype | None = None  # With a dtype, the forward also gives the output without the gated term.
    allows_int8: bool = False  # A route that has 8-bit products uses them in the forward.
    summaries: Summaries | None = None  # It goes with `Mask.regrouped`.


class Forward(NamedTuple):
    """With `coarse`, the output gains the term `gate · coarse`, in which a token reads its tile's row.

    k and v may have fewer heads than q, each of which serves a run of query heads, unless a mask has `bits` and is not
    `regrouped`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Mask = Mask()
    gate: Tensor | None = None
    coarse: Tensor | None = None  # contiguous fp32 [B, tiles, H, D]
    out: Tensor | None = None  # What to fill instead of a new tensor. Only with `Mask.regrouped`.


class Attended(NamedTuple):
    out: Tensor
    lse: Tensor  # fp32 [B, S, H], natural log
    ungated: Tensor | None = None


class Backward(NamedTuple):
    d_out: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor  # without the gated term
    lse: Tensor
    mask: Mask = Mask()
    d_means: Gradients | None = None  # of the tile means of q, k and v, which flow back into their tokens


Gradients = tuple[Tensor, Tensor, Tensor]


class Steps(Protocol):
    """Each `prepare` returns what runs its step on any tensors of the same signature, and holds on to none.

    Inputs are checked, not empty, and may have any strides. Results are contiguous.
    """

    def prepare_pack(self, mask: Tensor, /) -> Callable[[Tensor], Tensor]:
        """Turns a bool mask into bit rows."""

    def prepare_forward(self, tensors: Forward, /, settings: Settings) -> Callable[[Forward], Attended]: ...

    def prepare_backward(self, tensors: Backward, /, settings: Settings) -> Callable[[Backward], Gradients]: ...
