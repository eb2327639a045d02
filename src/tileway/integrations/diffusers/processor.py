"""The attention processor, and the hook that installs it and tells it each forward's grid and settings."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx.experimental import sym_node

from tileway.integrations.diffusers import settings
from tileway.integrations.diffusers.host import NO_CONTEXT_PARALLELISM, Wan
from tileway.integrations.diffusers.settings import Settings
from tileway.integrations.gate_files import GATE
from tileway.ops.block_sparse.tiling import Tiling
from tileway.ops.vsa.api import vsa

Rotary = tuple[Tensor, Tensor, tuple[int, ...], int, str]  # cos, sin, grid, kept, precision

# torch.compile makes a graph for each value of a float that reaches an operator, but one for all values of an integer.
# So the share of tiles that is kept travels as a multiple of 1 / _ALL, which `1 - sparsity` always is.
_ALL = 2**53
# A plain integer becomes dynamic only when it has changed, and never if it is read from a module.
_dynamic = getattr(sym_node, "DynamicInt", int)


class RopeHook:
    """VSA on one model. It appends the grid and the settings to `rotary_emb`, which the model hands to every block.

    A checkpointed block then sees them again when it is recomputed, whatever other forwards came in between. The
    result is a plain tuple because offloading hooks rebuild a block's arguments, and would drop an attribute.
    """

    def __init__(self, wan: Wan, chosen: Settings, precision: str, gates: Mapping[int, nn.Module]) -> None:
        self.model, self.precision = wan.model, precision
        self._saved = settings.saved(wan.model.config)
        self._registration = wan.model.rope.register_forward_hook(self)
        self.processors = [
            VsaProcessor(self, block, chosen.tile, is_gated=layer in gates, is_sparse=layer not in chosen.dense_layers)
            for layer, block in enumerate(wan.blocks)
        ]
        for layer, processor in enumerate(self.processors):
            processor.block.attn1.set_processor(processor)
            if layer in gates:
                processor.block.add_module(GATE, gates[layer])
        self.configure(chosen)
        self._watch_adapters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._watch_adapters()

    def _watch_adapters(self) -> None:
        from tileway.integrations.diffusers import adapters  # It loads torch's compiler, which takes seconds.

        adapters.unchecked.add(self.model)
        self._check, self._check_while_compiling = adapters.check, adapters.check_while_compiling

    def configure(self, chosen: Settings) -> None:
        self.settings, self._kept = chosen, _dynamic(int((1 - chosen.sparsity) * _ALL))
        if self.processors:
            settings.write(self.model, chosen._asdict())

    def remove(self) -> None:
        self._registration.remove()
        if self.processors:
            settings.write(self.model, self._saved)
        while self.processors:
            processor = self.processors.pop()
            if processor.block.attn1.processor is processor:
                processor.block.attn1.set_processor(processor.dense)
            if processor.is_gated:
                delattr(processor.block, GATE)

    def __call__(self, rope: Any, args: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> Rotary:
        for layer, processor in enumerate(self.processors):
            if processor.block.attn1.processor is not processor:
                raise RuntimeError(
                    f"the processor of blocks.{layer}.attn1 was replaced while VSA is enabled: "
                    "call the handle's disable(), and then enable_vsa again if it is still wanted"
                )
        if torch.is_grad_enabled() and hasattr(self.model, "peft_config"):
            if torch.compiler.is_dynamo_compiling():
                self._check_while_compiling()
            else:
                self._check(self.model)
        (frames, height, width), (t, h, w) = args[0].shape[2:], rope.patch_size
        return *output, (frames // t, height // h, width // w), self._kept, self.precision


def _of_dense(name: str) -> property:
    """A setting that diffusers writes on processors. It goes to the replaced one, which has it when it returns."""
    return property(lambda self: getattr(self.dense, name), lambda self, value: setattr(self.dense, name, value))


class VsaProcessor:
    """One block's self-attention. With nothing to skip, no gate and full precision, the replaced processor runs."""

    _attention_backend = _of_dense("_attention_backend")
    _parallel_config = _of_dense("_parallel_config")

    def __init__(self, hook: RopeHook, block: Any, tile: tuple[int, ...], *, is_gated: bool, is_sparse: bool) -> None:
        self.hook = hook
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
        if rotary_emb is None or len(rotary_emb) != 5:
            raise ValueError("VSA takes the video's grid from rotary_emb, which must be what the model's rope returned")
        if encoder_hidden_states is not None or attention_mask is not None:
            raise ValueError(
                "VSA is self-attention with no mask: encoder_hidden_states and attention_mask must be None"
            )
        cos, sin, grid, kept, precision = rotary_emb
        if cos.shape[1] != math.prod(grid) or getattr(self.dense, "_parallel_config", None) is not None:
            raise NotImplementedError(NO_CONTEXT_PARALLELISM)
        if not self.is_sparse:
            kept = _ALL
        if not self.is_gated and precision == "full" and kept == _ALL:
            return self.dense(attn, hidden_states, None, None, (cos, sin))
        attended = self._attend(attn, hidden_states, (cos, sin, grid, kept, precision))
        return attn.to_out[1](attn.to_out[0](attended.flatten(2)))

    def _attend(self, attn: Any, x: Tensor, rotary: Rotary) -> Tensor:
        """This is a method of its own so that q, k, v and the gate are freed before the output projection."""
        cos, sin, grid, kept, precision = rotary
        topk = max(math.ceil(kept / _ALL * Tiling(grid, self.tile, ()).num_video_tiles), 1)  # as vsa's sparsity gives
        heads = (attn.heads, -1)
        q, k, v = attn.to_qkv(x).chunk(3, -1) if attn.fused_projections else (attn.to_q(x), attn.to_k(x), attn.to_v(x))
        q = _rotated(attn.norm_q(q).unflatten(2, heads), cos, sin)
        k = _rotated(attn.norm_k(k).unflatten(2, heads), cos, sin)
        gate = getattr(self.block, GATE)(x).unflatten(2, heads) if self.is_gated else 0.0
        return vsa(q, k, v.unflatten(2, heads), grid=grid, topk=topk, gate=gate, tile=self.tile, precision=precision)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each pair of neighbouring channels. `cos` and `sin` hold every angle twice, and may be wider than x."""
    real, imaginary, cos, sin = x[..., ::2], x[..., 1::2], cos[..., ::2], sin[..., ::2]
    turned = torch.empty_like(x)
    turned[..., ::2] = (real * cos).addcmul_(imaginary, sin, value=-1)
    turned[..., 1::2] = (real * sin).addcmul_(imaginary, cos)
    return turned
