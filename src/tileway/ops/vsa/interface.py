"""The steps that VSA adds to the block-sparse engine. `reference.py` defines them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from tileway.ops.block_sparse.padding import Prepare, padded
from tileway.ops.block_sparse.tiling import Tiling

Tiled = tuple[tuple[Tensor, ...], Tensor | None]
"""Up to three tensors of one shape, and the int32 sizes of their tiles, if not all of each tile takes part."""

Choice = tuple[Tensor, Tensor]
"""The contiguous, stacked means of q and k, and the contiguous bit rows to write."""


class Top(NamedTuple):
    """Each of the query tiles in `rows` takes the first `always` key tiles, and the `k` best of the others."""

    rows: range
    always: int
    k: int
    scale: float

    def views(self, means: Tensor, bits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The means of these query tiles, those of the key tiles that compete, and the query tiles' bit rows."""
        rows = slice(self.rows.start, self.rows.stop)
        return means[0, :, rows], means[1, :, self.always :], bits[:, :, rows]


class Gated(NamedTuple):
    d_out: Tensor
    gate: Tensor | None
    coarse: Tensor  # contiguous fp32 [B, tiles, H, D]


class Gate(NamedTuple):
    tiling: Tiling
    number: float  # It stands for a gate that is None.
    has_gradient: bool


class Steps(Protocol):
    """Each `prepare` returns what runs its step on any tensors of the same signature, and holds on to none.

    Inputs are checked, not empty, and may have any strides. Results are contiguous.
    """

    def prepare_mean(self, tensors: Tiled, /, tiling: Tiling) -> Callable[[Tiled], Tensor]:
        """The mean of each tile of each tensor: `[tensors, B, tiles, H, D]`."""

    def prepare_mean_backward(self, tensors: Tiled, /, tiling: Tiling) -> Callable[[Tiled], Tensor]:
        """From the gradient of one tensor's means to that of the tensor."""

    def prepare_topk(self, scores: Tensor, /, k: int) -> Callable[[Tensor], Tensor]: ...

    def prepare_choice(self, tensors: Choice, /, top: Top) -> Callable[[Choice], None]:
        """Words that hold only `always` bits may be left as they are, so they must come filled with ones."""

    def prepare_gate_backward(self, tensors: Gated, /, gate: Gate) -> Callable[[Gated], tuple[Tensor, Tensor | None]]:
        """The gradients of the coarse rows and of the gate, both in the dtype of `d_out`."""


def padded_choice(prepare: Prepare[Choice, Top, None]) -> Prepare[Choice, Top, None]:
    """The kernels that score tiles have the engine's head sizes. The means of v, if they follow, are not read."""
    return padded(prepare, lambda pad, x: (pad(x[0][:2]), x[1]), lambda _crop, _nothing: None)
