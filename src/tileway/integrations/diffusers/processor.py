"""The attention processor, and the hook that tells it each forward's grid and sparsity."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tileway.integrations.diffusers.gates import GATE
from tileway.integrations.diffusers.host import NO_CONTEXT_PARALLELISM
from tileway.ops.vsa.api import vsa

Rotary = tuple[Tensor, Tensor, tuple[int, ...], float]  # cos, sin, grid, sparsity


class RopeHook:
    """Appends the grid and the sparsity to `rotary_emb`, which the model hands to every block.

    A checkpointed block then sees them again when it is recomputed, whatever other forwards came in between. The
    result is a plain tuple because offloading hooks rebuild a block's arguments, and would drop an attribute.
    """

    def __init__(self, sparsity: float, processors: Sequence[VsaProcessor]) -> None:
        self.sparsity = sparsity
        self.processors = list(processors)

    def __call__(self, rope: Any, args: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> Rotary:
        for layer, processor in enumerate(self.processors):
            if processor.block.attn1.processor is not processor:
                raise RuntimeError(
                    f"the processor of blocks.{layer}.attn1 was replaced while VSA is enabled: "
                    "call the handle's disable(), and then enable_vsa again if it is still wanted"
                )
        (frames, height, width), (t, h, w) = args[0].shape[2:], rope.patch_size
        return *output, (frames // t, height // h, width // w), self.sparsity


def _of_dense(name: str) -> property:
    """A setting that diffusers writes on processors. It goes to the replaced one, which has it when it returns."""
    return property(lambda self: getattr(self.dense, name), lambda self, value: setattr(self.dense, name, value))


class VsaProcessor:
    """One block's self-attention. With nothing to skip and no gate, it leaves the work to the processor it replaced."""

    _attention_backend = _of_dense("_attention_backend")
    _parallel_config = _of_dense("_parallel_config")

    def __init__(self, block: Any, tile: tuple[int, ...], *, is_gated: bool, is_sparse: bool) -> None:
        self.block = block  # The gate is looked up in it at each call, since LoRA and quantisation replace modules.
        self.dense = block.attn1.processor
        self.tile = tile
        self.is_gated = is_gated
        self.is_sparse = is_sparse

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        rotary_emb: Rotary | None = None,
    ) -> Any:
        if rotary_emb is None or len(rotary_emb) != 4:
            raise ValueError("VSA takes the video's grid from rotary_emb, which must be what the model's rope returned")
        if encoder_hidden_states is not None or attention_mask is not None:
            raise ValueError(
                "VSA is self-attention with no mask: encoder_hidden_states and attention_mask must be None"
            )
        cos, sin, grid, sparsity = rotary_emb
        if cos.shape[1] != math.prod(grid) or getattr(self.dense, "_parallel_config", None) is not None:
            raise NotImplementedError(NO_CONTEXT_PARALLELISM)
        if not self.is_sparse:
            sparsity = 0.0
        if sparsity == 0 and not self.is_gated:
            return self.dense(attn, hidden_states, None, None, (cos, sin))
        attended = self._attend(attn, hidden_states, (cos, sin, grid, sparsity))
        return attn.to_out[1](attn.to_out[0](attended.flatten(2)))

    def _attend(self, attn: Any, x: Tensor, rotary: Rotary) -> Tensor:
        """This is a method of its own so that q, k, v and the gate are freed before the output projection."""
        cos, sin, grid, sparsity = rotary
        heads = (attn.heads, -1)
        q, k, v = attn.to_qkv(x).chunk(3, -1) if attn.fused_projections else (attn.to_q(x), attn.to_k(x), attn.to_v(x))
        q = _rotated(attn.norm_q(q).unflatten(2, heads), cos, sin)
        k = _rotated(attn.norm_k(k).unflatten(2, heads), cos, sin)
        gate = getattr(self.block, GATE)(x).unflatten(2, heads) if self.is_gated else 0.0
        return vsa(q, k, v.unflatten(2, heads), grid=grid, sparsity=sparsity, gate=gate, tile=self.tile)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each pair of neighbouring channels. `cos` and `sin` hold every angle twice, and may be wider than x."""
    real, imaginary, cos, sin = x[..., ::2], x[..., 1::2], cos[..., ::2], sin[..., ::2]
    turned = torch.empty_like(x)
    turned[..., ::2] = (real * cos).addcmul_(imaginary, sin, value=-1)
    turned[..., 1::2] = (real * sin).addcmul_(imaginary, cos)
    return turned
