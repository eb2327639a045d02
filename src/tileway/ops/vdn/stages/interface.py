"""The steps that a route provides. `reference.py` defines them; `triton.py` and `cubin.py` match it."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

Tensors = tuple[Tensor, ...]
Run = Callable[[Tensors], None]


class States(NamedTuple):
    """The tensors of `gather_linear_state`. `out` is contiguous."""

    prefix: Tensor
    suffix: Tensor
    alpha: Tensor
    text_state: Tensor | None
    out: Tensor


class Steps(Protocol):
    """Each `prepare` returns what runs its step on any tensors of the same signature, and holds on to none.

    Inputs are checked, not empty, and may have any strides. Activations come as `[F, S, H, d]` views. Each step fills
    `out`, such a view of a new tensor, which is dense in that order or as `[F, H, S, d]`. Weights and `beta` are of any
    floating-point type but fp64 on the fast routes.
    """

    def prepare_temporal_conv_act(self, tensors: Tensors, /, l2norm: bool) -> Run:
        """The tensors are x, a weight `[H · d, 5]` and out."""

    def prepare_silu_l2norm(self, tensors: Tensors, /, l2norm: bool) -> Run:
        """The tensors are x and out."""

    def prepare_frame_stats_prep(self, tensors: Tensors, /) -> Run:
        """The tensors are key, value and beta `[F, S, H]`, then four outs: k, k in fp32, fp32 k·β and v·β."""

    def prepare_linear_epilogue(self, tensors: Tensors, /, eps: float) -> Run:
        """The tensors are readout, gate, a weight `[d]` and out."""

    def prepare_gather_linear_state(
        self, tensors: States, /, ends: tuple[int, ...], is_bridged: bool
    ) -> Callable[[States], None]:
        """It has no cubin. `ends` holds each frame's lo and hi in turn."""
