"""`TilewayVSA`. Wan makes q, k and v itself, so LoRA and quantised weights hold. The gate comes from their input."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tileway.integrations.comfyui import gates as gate_models
from tileway.integrations.comfyui.hook import HOOK, Options, read_request, unboxed
from tileway.integrations.comfyui.models import uncompiled
from tileway.integrations.comfyui.patch import HookIgnoredError, Patch, intercepted
from tileway.ops import validate
from tileway.ops.vsa import vsa


def with_vsa(model: Any, gates: str, sparsity: float, precision: str) -> Any:
    precision = validate.choice("precision", precision, validate.PRECISIONS)
    sparsity = validate.share("sparsity", sparsity)
    network = uncompiled(model.get_model_object("diffusion_model"))
    patcher = gate_models.load(gates, model, blocks=len(_self_attentions(network)), width=network.dim)
    clone = _Vsa(patcher, sparsity, precision).clone(model)
    clone.set_additional_models(_Vsa.NAME, [patcher])
    return clone


def _self_attentions(network: Any) -> list[nn.Module]:
    layers = [uncompiled(getattr(block, "self_attn", None)) for block in getattr(network, "blocks", ())]
    if {type(layer).__name__ for layer in layers} != {"WanSelfAttention"}:
        raise TypeError(
            f"TilewayVSA needs a Wan model with plain self-attention, got {type(network).__name__}: "
            "use TilewayAttention for it"
        )
    return layers


class _Vsa(Patch):
    NAME = "TilewayVSA"
    WHY_NO_CALL = "another node runs the model without the self-attention of its blocks"

    def __init__(self, gates: Any, sparsity: float, precision: str) -> None:
        super().__init__()
        self.gates = gates  # The patcher: ComfyUI reports a leak if the modules outlive it.
        self.sparsity = sparsity
        self.precision = precision

    def enter(self, network: nn.Module, latent: Tensor, options: Options, changes: ExitStack) -> None:
        wan = uncompiled(network)
        # Wan pads the latent to whole patches.
        grid = [math.ceil(size / patch) for size, patch in zip(latent.shape[2:], wan.patch_size, strict=True)]
        for layer, module in enumerate(_self_attentions(wan)):
            changes.enter_context(intercepted(module, partial(self._self_attention, layer, grid)))

    @torch.compiler.disable(recursive=False)  # type: ignore[no-untyped-call, untyped-decorator]
    def _self_attention(
        self,
        layer: int,
        grid: Sequence[int],
        forward: Callable[..., Tensor],
        x: Tensor,
        freqs: Tensor,
        transformer_options: Options | None = None,
        **others: object,
    ) -> Tensor:
        """The hook is set for this call alone, so that cross-attention keeps whatever other nodes gave it."""
        inputs = [x]
        options = transformer_options or {}
        override = partial(self._attend, layer, options.get("grid_sizes", grid), inputs)
        out = forward(x, freqs, transformer_options={**options, HOOK: override}, **others)
        if inputs:
            raise HookIgnoredError(
                f"TilewayVSA: another node replaced blocks.{layer}.self_attn with code that ignores ComfyUI's "
                "attention override, so the layer ran without VSA. Remove one of the two nodes"
            )
        return out

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _attend(
        self, layer: int, grid: Sequence[int], inputs: list[Tensor], _func: object, /, *args: Any, **kwargs: Any
    ) -> Tensor:
        request = read_request(*unboxed(args), **kwargs)
        q, k, v, mask, scale = request.call[:5]
        if not inputs or mask is not None:
            raise RuntimeError(
                f"TilewayVSA: another node makes blocks.{layer}.self_attn attend with a mask or more than once, "
                "which VSA cannot. Remove one of the two nodes"
            )
        if not q.shape[1] == k.shape[1] == math.prod(grid):
            raise ValueError(
                f"TilewayVSA: blocks.{layer}.self_attn has {k.shape[1]} tokens, but the video's grid {tuple(grid)} has "
                f"{math.prod(grid)}. VSA cannot place other tokens, such as a reference image's: use TilewayAttention"
            )
        gate = self.gates.model[layer](inputs.pop()).view(q.shape)
        out = vsa(q, k, v, grid=tuple(grid), sparsity=self.sparsity, gate=gate, scale=scale, precision=self.precision)
        self.report.tally(f"blocks.{layer}").take(is_sparse=self.sparsity > 0)
        return request.answer(out)
