"""The steps that a route provides. `reference.py` defines them; `triton/` matches it."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from torch import Tensor

from tileway.ops.vdn.bounds import Window

RULES = ("vdn_solve", "vdn_scaled", "sana_scaled")


class Conv(NamedTuple):
    """Weights of any floating-point type. As gradients they are fp32."""

    spatial: Tensor  # [H · d, 5, 5]
    temporal: Tensor  # [H · d, 5]


class Transitions(NamedTuple):
    """A frame turns a state into `state · diag(α) · carry + write`. Both are contiguous fp32 `[B, F, H, d, d]`."""

    carry: Tensor  # symmetric: `(I + A)⁻¹`, or `I − A/S` under "sana_scaled"
    write: Tensor  # J: its rows are value channels, and its columns key channels


class Memory(NamedTuple):
    """All that decides which state a frame reads."""

    transitions: Transitions
    alpha: Tensor  # contiguous fp32 [B, F, H, d]
    start: Tensor | None  # contiguous fp32 [B, H, d, d]
    window: Window
    is_bridged: bool


class Readers(NamedTuple):
    """What reads the states, and the epilogue after it."""

    q: Tensor  # before its activation
    gate: Tensor
    weight: Tensor  # [d], of any floating-point type
    eps: float


class RecallGradients(NamedTuple):
    """All contiguous fp32. `transitions.carry` need not be symmetric."""

    transitions: Transitions
    alpha: Tensor
    start: Tensor | None
    weight: Tensor


class Steps(Protocol):
    """Inputs are checked, not empty, without their anchor frames, and may have any strides.

    Activations are `[B, F·S, H, d]` of one dtype. A step that writes an activation of the caller's is given a slice
    `[:, a:b]` of a contiguous tensor to fill. For fp64 activations, read fp64 wherever this file says fp32.
    """

    def features(self, x: Tensor, conv: Conv | None, grid: tuple[int, int, int], l2norm: bool) -> Tensor:
        """The convolutions, `silu`, and `unit` if asked: contiguous, of x's dtype."""

    def features_backward(
        self, d_features: Tensor, x: Tensor, conv: Conv | None, grid: tuple[int, int, int], l2norm: bool, dx: Tensor
    ) -> Conv | None:
        """Fills `dx`. `d_features` is contiguous, of x's dtype, and may be overwritten."""

    def transitions(self, k: Tensor, v: Tensor, beta: Tensor, frames: int, rule: str) -> Transitions:
        """From the features. `beta` is `[B, F·S, H]` of any floating-point type."""

    def transitions_backward(
        self, d: Transitions, result: Transitions, k: Tensor, v: Tensor, beta: Tensor, rule: str, d_beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Fills `d_beta`, and returns dk and dv, contiguous and of k's dtype. `d` may be overwritten."""

    def recall(self, readers: Readers, memory: Memory, out: Tensor) -> None:
        """Both scans, each frame's state, the readout with `unit(silu(q))`, and the epilogue."""

    def recall_backward(
        self, d_out: Tensor, readers: Readers, memory: Memory, dq: Tensor, d_gate: Tensor
    ) -> RecallGradients:
        """Fills `dq` and `d_gate`. It scans again: no state is saved."""
