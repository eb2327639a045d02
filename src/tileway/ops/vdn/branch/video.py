"""A call of `linear_branch` as its steps see it: without the anchor frames."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from tileway.ops.operands import wide
from tileway.ops.vdn.bounds import Window
from tileway.ops.vdn.branch.arguments import Inputs, Settings
from tileway.ops.vdn.branch.interface import Conv, Memory, Readers, Transitions


class Video(NamedTuple):
    inputs: Inputs
    settings: Settings

    @property
    def grid(self) -> tuple[int, int, int]:
        frames, height, width, *_ = self.settings
        return max(frames - 2 * self.settings.dropped, 0), height, width

    @property
    def is_empty(self) -> bool:
        return self.inputs.q.numel() == 0 or self.grid[0] == 0

    @property
    def convs(self) -> tuple[Conv | None, Conv | None]:
        """Of k and of v."""
        x = self.inputs
        return _conv(x.k_spatial, x.k_temporal), _conv(x.v_spatial, x.v_temporal)

    @property
    def readers(self) -> Readers:
        x = self.inputs
        return Readers(self.inner(x.q), self.inner(x.gate), x.norm_weight, self.settings.eps)

    def memory(self, transitions: Transitions) -> Memory:
        x, settings = self
        alpha = self.inner(x.alpha).to(wide(x.q.dtype)).contiguous()
        start = None if x.text_state is None else x.text_state.to(wide(x.q.dtype)).contiguous()
        window = Window(settings.chunk, settings.radius, settings.dropped)
        return Memory(transitions, alpha, start, window, settings.is_bridged)

    def inner(self, x: Tensor) -> Tensor:
        """A view without the anchor frames, of a tensor whose second axis is tokens or frames."""
        edge = self._edge(x)
        return x[:, edge:-edge] if edge else x

    def blank(self, like: Tensor) -> Tensor:
        """A contiguous tensor with zeros in its anchor frames, for a step to fill the rest."""
        x = like.new_empty(like.shape)
        if edge := self._edge(x):
            x[:, :edge].zero_()
            x[:, -edge:].zero_()
        return x

    def _edge(self, x: Tensor) -> int:
        return x.shape[1] // self.settings.frames * self.settings.dropped


def _conv(spatial: Tensor | None, temporal: Tensor | None) -> Conv | None:
    return None if spatial is None or temporal is None else Conv(spatial, temporal)
