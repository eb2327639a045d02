"""ComfyUI's attention hook: `transformer_options[HOOK](func, q, k, v, heads, ...)`, where `func` is its own backend."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tileway.integrations.takeover import Call

HOOK = "optimized_attention_override"

Options = dict[str, Any]  # ComfyUI's `transformer_options`

# These change no result: the shapes show grouped heads, and the other keeps ComfyUI from calling the hook twice.
_HARMLESS = {"enable_gqa", "_inside_attn_wrapper"}


class Request(NamedTuple):
    """One call of the hook."""

    call: Call
    options: Options
    keeps_heads: bool  # whether the result is `[batch, heads, seq, dim]`, and not `[batch, seq, heads * dim]`
    obstacle: str | None  # a reason to stay with ComfyUI that `call` does not show

    def answer(self, out: Tensor) -> Tensor:
        """A result of `[batch, seq, heads, dim]` in the layout that was asked for."""
        return out.transpose(1, 2) if self.keeps_heads else out.flatten(2)


def unboxed(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """ComfyUI opens its containers of q, k and v before the hook, unless the outermost override asks for them."""
    return tuple(each.take() if hasattr(each, "peek") else each for each in args)


def read_request(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    *,
    scale: float | None = None,
    low_precision_attention: bool = True,
    transformer_options: Options | None = None,
    **others: object,
) -> Request:
    """Takes the hook's arguments after `func`, and copies no tensor."""
    if skip_reshape:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    else:
        q, k, v = (x.flatten(2) for x in (q, k, v))  # SD3 passes v with its heads apart.
        dim = q.shape[2] // heads
        if dim and not any(x.shape[2] % dim for x in (q, k, v)):  # Others stay whole, and `obstacle` refuses them.
            q, k, v = (torch.unflatten(x, 2, (-1, dim)) for x in (q, k, v))
    if mask is not None and mask.dim() == 3:  # Its first axis is the batch, where SDPA would read heads.
        mask = mask[:, None]
    obstacle = None
    if attn_precision == torch.float32 or not low_precision_attention:
        obstacle = "the model asks for high precision"
    if unknown := others.keys() - _HARMLESS:
        obstacle = f"the unknown argument {min(unknown)}"
    return Request(Call(q, k, v, mask, scale), transformer_options or {}, skip_output_reshape, obstacle)
