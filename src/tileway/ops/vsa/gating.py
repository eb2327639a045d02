"""`combine`: the gated sum of the two branches, for callers who run the stages themselves."""

from __future__ import annotations

import torch
from torch import Tensor

from tileway.ops import validate
from tileway.runtime import torch_compat


def combine(
    coarse: Tensor, sparse: Tensor, gate: Tensor | float, *, block: int = 64, reuse_sparse: bool = False
) -> Tensor:
    """`sparse + gate · coarse`, with each row of `coarse [B, N, H, D]` broadcast over its block of `sparse`.

    `gate` is a number or a tensor of `sparse`'s shape. With `reuse_sparse`, the result is written into `sparse` and
    nothing is allocated, provided that autograd does not track `sparse` and all tensors share its dtype.
    """
    block = validate.integer("block", block, least=1)
    batch, tokens, heads, dim = validate.activation("sparse", sparse).shape
    if tokens % block:
        raise ValueError(f"block must divide sparse's length of {tokens}, got {block}")
    blocks = (tokens // block, block)
    validate.tensor("coarse", coarse, validate.FLOATS, sparse.device)
    validate.shape("coarse", coarse, (batch, blocks[0], heads, dim), f"one row for each block of {block} in sparse")
    dtypes = [sparse.dtype, coarse.dtype]
    if isinstance(gate, Tensor):
        validate.shape(
            "gate", validate.tensor("gate", gate, validate.FLOATS, sparse.device), sparse.shape, "sparse's shape"
        )
        dtypes.append(gate.dtype)
    else:
        gate = validate.number("gate", gate)

    rows = coarse.unsqueeze(2)
    if reuse_sparse and len(set(dtypes)) == 1 and _is_writable(sparse):
        out = sparse.detach() if _is_view_about_to_get_history(sparse, coarse, gate) else sparse
    elif not sparse.is_contiguous() or torch_compat.is_any_autocast_enabled():  # autocast rejects the other 16-bit type
        dtype = torch.promote_types(torch.promote_types(dtypes[0], dtypes[1]), dtypes[-1])
        out = sparse.to(dtype, memory_format=torch.contiguous_format, copy=True)
    elif isinstance(gate, Tensor):
        return torch.unflatten(sparse, 1, blocks).addcmul(torch.unflatten(gate, 1, blocks), rows).flatten(1, 2)
    else:
        return torch.unflatten(sparse, 1, blocks).add(rows, alpha=gate).flatten(1, 2)

    if isinstance(gate, Tensor):
        torch.unflatten(out, 1, blocks).addcmul_(torch.unflatten(gate, 1, blocks), rows)
    else:
        torch.unflatten(out, 1, blocks).add_(rows, alpha=gate)
    return out


def _is_view_about_to_get_history(x: Tensor, *terms: Tensor | float) -> bool:
    """Autograd refuses that for some views, such as those of `unbind`."""
    is_recorded = torch.is_grad_enabled() and any(isinstance(term, Tensor) and term.requires_grad for term in terms)
    return is_recorded and not torch.compiler.is_compiling() and torch_compat.may_be_view(x)


def _is_writable(x: Tensor) -> bool:
    is_tracked = torch.is_grad_enabled() and x.requires_grad
    is_expanded = any(length > 1 and stride == 0 for length, stride in zip(x.shape, x.stride(), strict=True))
    return not (is_tracked or is_expanded)
