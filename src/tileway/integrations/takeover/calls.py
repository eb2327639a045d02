"""Whether one attention call of a host goes to `tileway.attention`, and running it there. Nothing here syncs."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tileway.integrations.takeover.report import Tally
from tileway.integrations.takeover.settings import Settings
from tileway.ops import validate
from tileway.ops.attention import attention
from tileway.ops.operands import wide
from tileway.routing.hosts import fast_route_predicate

# A prompt is shorter than this. Among so few keys one often takes most of the weight, and INT8 errs most there.
PROMPT_TOKENS = 4096
MEASURED_ROWS = 128
FLOAT_MASK = "a float mask"
_GOLDEN = (5**0.5 - 1) / 2

_has_fast_route = fast_route_predicate("attention", lambda empty, dim: [empty(1, 1, 1, dim)] * 3)


class Call(NamedTuple):
    """The arguments of `scaled_dot_product_attention`, but with q, k and v as `[batch, seq, heads, dim]` views.

    `mask` is as SDPA takes it: it broadcasts to `[batch, heads, queries, keys]`.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    scale: float | None = None
    dropout: float = 0.0
    is_causal: bool = False

    def key_mask(self) -> Tensor | None:
        """A view of the mask as `[batch or 1, keys]`, for a call that has no `obstacle`."""
        return None if self.mask is None else _with_four_axes(self.mask)[:, 0, 0]


def obstacle(call: Call, min_tokens: int) -> str | None:
    """Why the call stays with the host, or None if tileway takes it. It reads no values, so Dynamo traces it."""
    q, k, v = call.q, call.k, call.v
    if not _are_shapes_plain(q, k, v):
        return "q, k and v differ in batch, heads or head size"
    if q.shape[1] != k.shape[1] and k.shape[1] < PROMPT_TOKENS:
        return "cross-attention"
    if q.shape[1] < min_tokens or k.shape[1] < min_tokens:
        return "fewer tokens than min_tokens"
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return "gradients"
    if call.dropout:
        return "dropout"
    if call.is_causal:
        return "a causal mask"
    return _mask_obstacle(call) or _route_obstacle(q, k, v)


def attend(call: Call, settings: Settings, tally: Tally, sparsity: float, prefix: int = 0, suffix: int = 0) -> Tensor:
    """Runs and counts a call that has no `obstacle`. The result is a contiguous `[batch, seq, heads, dim]`.

    Args:
        call: The call.
        settings: They give the precision, and say whether to measure.
        tally: The counts of the call's layer.
        sparsity: What `settings.sparsity_at` gave for this call.
        prefix: So many tokens at the start are text or audio, and are attended exactly.
        suffix: Likewise at the end. A call that cannot hold these two has no sparsity.
    """
    q, k, v = call.q, call.k, call.v
    if prefix + suffix and not prefix + suffix < q.shape[1] == k.shape[1]:
        sparsity, prefix, suffix = 0.0, 0, 0
    out = attention(
        q,
        k,
        v,
        scale=call.scale,
        key_mask=call.key_mask(),
        precision=settings.precision,
        sparsity=sparsity,
        prefix=prefix,
        suffix=suffix,
    )
    tally.take(is_sparse=sparsity > 0, errors=_errors(call, out) if settings.measure and out.numel() else None)
    return out


def _are_shapes_plain(q: Tensor, k: Tensor, v: Tensor) -> bool:
    if not q.dim() == k.dim() == 4 or k.shape != v.shape:
        return False
    return q.shape[0] == k.shape[0] and q.shape[3] == k.shape[3] and k.shape[2] > 0 and q.shape[2] % k.shape[2] == 0


def _with_four_axes(mask: Tensor) -> Tensor:
    return mask[(None,) * (4 - mask.dim())]


def _mask_obstacle(call: Call) -> str | None:
    if call.mask is None:
        return None
    if call.mask.dtype != torch.bool:
        return FLOAT_MASK
    mask = _with_four_axes(call.mask)
    (batch, queries, heads, _), keys = call.q.shape, call.k.shape[1]
    if mask.dim() == 4 and mask.shape[3] == keys and (mask.shape[0] == 1 or mask.shape[0] == batch):
        is_repeated = [
            mask.shape[axis] == 1 or (mask.shape[axis] == length and mask.stride(axis) == 0)
            for axis, length in ((1, heads), (2, queries))
        ]
        if all(is_repeated):
            return None
    return "a mask for each query or head"


def _route_obstacle(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    dtype = _autocast_dtype(q)
    if not dtype == _autocast_dtype(k) == _autocast_dtype(v):
        return "q, k and v differ in dtype"
    if q.is_cuda:  # Here SDPA is better than the `reference` route.
        is_taken = _has_fast_route(dtype, q.shape[3])
        return None if is_taken else f"no fast route takes {dtype} with head size {int(q.shape[3])}"
    return None if q.is_cpu and dtype in validate.FLOATS else f"no route takes {dtype} on {q.device.type}"


def _autocast_dtype(x: Tensor) -> torch.dtype:
    """The dtype of `validate.autocast(x)`, without the copy."""
    kind = x.device.type
    is_cast = x.dtype in validate.FLOATS[:3] and kind in ("cuda", "cpu") and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_cast else x.dtype


def _errors(call: Call, out: Tensor) -> Tensor:
    """The relative L2 error of some rows against SDPA's: over all heads, and in the worst one."""
    queries, key_mask = out.shape[1], call.key_mask()
    rows = torch.arange(min(queries, MEASURED_ROWS), device=out.device)
    if queries > MEASURED_ROWS:  # An even spacing could meet the same pixel of every frame.
        rows = (rows * _GOLDEN % 1 * queries).long()
    q, k, v = (x.transpose(1, 2) for x in (call.q[:, rows], call.k, call.v))
    mask = None if key_mask is None else key_mask[:, None, None]
    exact = scaled_dot_product_attention(q, k, v, mask, scale=call.scale, enable_gqa=q.shape[1] != k.shape[1])
    exact = exact.transpose(1, 2).to(wide(out.dtype))
    wrong, whole = (x.square().sum((0, 1, 3)) for x in (out[:, rows] - exact, exact))
    whole = whole.clamp_min(torch.finfo(whole.dtype).tiny)
    return torch.stack([wrong.sum() / whole.sum(), (wrong / whole).max()]).sqrt().float()
