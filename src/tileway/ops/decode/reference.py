"""The `reference` route: the definition, in plain PyTorch. It takes the keys a chunk at a time, and never syncs."""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor

from tileway.ops.decode.interface import Parts, Run, Settings, Tensors
from tileway.ops.library import without_autocast
from tileway.ops.operands import wide
from tileway.ops.plans import as_is

CHUNK = 512


def capacity(tensors: Tensors) -> int:
    """The most keys that a sequence can have."""
    return tensors.k.shape[1] * (1 if tensors.page_table is None else tensors.page_table.shape[1])


def ranges(tensors: Tensors, window: int | None) -> tuple[Tensor, Tensor]:
    """The first key that each query sees and the one after its last, both `[batch, T]`."""
    (batch, tokens, _, _), device = tensors.q.shape, tensors.q.device
    lengths = torch.full((batch,), capacity(tensors), device=device) if tensors.lengths is None else tensors.lengths
    end = lengths[:, None] + torch.arange(1 - tokens, 1, device=device)
    first = torch.zeros_like(end) if window is None else (end - window).clamp(min=0)
    return first if tensors.starts is None else first.maximum(tensors.starts[:, None]), end


def prepare(tensors: Tensors, settings: Settings) -> Run:
    is_apart = settings.is_deterministic and tensors.q.shape[0] > 1
    return partial(_attend_apart if is_apart else _attend, settings)


def merge(tensors: Parts) -> tuple[Tensor, Tensor]:
    outs, lses, sinks = tensors
    lses = lses.to(wide(outs.dtype))
    row_max = _finite(lses.amax(0)) if len(lses) else lses.new_zeros(lses.shape[1:])
    weights = (lses - row_max).exp()
    acc = (weights[..., None] * outs.masked_fill(lses.isneginf()[..., None], 0)).sum(0)
    out, lse = _normalized(acc, weights.sum(0), row_max, sinks)
    return out.to(outs.dtype).contiguous(), lse.float().contiguous()


prepare_merge = as_is(merge)


@without_autocast
def _attend(settings: Settings, tensors: Tensors) -> None:
    exact = wide(tensors.q.dtype)
    q = torch.unflatten(tensors.q.to(exact), 2, (tensors.k.shape[2], tensors.q.shape[2] // tensors.k.shape[2]))
    k_scale = settings.k_scale if tensors.k_scale is None else tensors.k_scale.to(exact).reshape(())
    v_scale = settings.v_scale if tensors.v_scale is None else tensors.v_scale.to(exact).reshape(())
    first, end = ranges(tensors, settings.window)
    is_wrong = torch.zeros_like(first, dtype=torch.bool)
    for x in (tensors.lengths, tensors.starts):
        if x is not None:
            is_wrong |= ((x < 0) | (x.long() > capacity(tensors)))[:, None]

    row_max, row_sum = q.new_full(q.shape[:4], -math.inf), q.new_zeros(q.shape[:4])
    acc = q.new_zeros(*q.shape[:4], tensors.v.shape[3])
    for start in range(0, capacity(tensors), CHUNK):
        places = torch.arange(start, min(start + CHUNK, capacity(tensors)), device=q.device)
        sees = (first[..., None] <= places) & (places < end[..., None])
        k, v, is_missing = _rows(tensors, places, exact)
        is_wrong |= (sees & is_missing[:, None]).any(2)
        scores = torch.einsum("bthgd,bnhd->bthgn", q, k) * (settings.scale * k_scale)
        if settings.softcap is not None:
            scores = settings.softcap * (scores / settings.softcap).tanh()
        scores = scores.masked_fill(~sees[:, :, None, None], -math.inf)
        previous, row_max = row_max, row_max.maximum(scores.amax(4))
        weights, decay = (scores - _finite(row_max)[..., None]).exp(), (previous - _finite(row_max)).exp()
        v = v.masked_fill(~(sees.any(1) & ~is_missing)[..., None, None], 0)  # a zero weight would not hide a NaN
        row_sum = row_sum * decay + weights.sum(4)
        acc = acc * decay[..., None] + torch.einsum("bthgn,bnhd->bthgd", weights, v)

    acc, row_sum, row_max = (x.flatten(2, 3) for x in (acc * v_scale, row_sum, _finite(row_max)))
    out, lse = _normalized(acc, row_sum.masked_fill(is_wrong[..., None], math.nan), row_max, tensors.sinks)
    tensors.out.copy_(out)
    if tensors.lse is not None:
        tensors.lse.copy_(lse)


def _attend_apart(settings: Settings, tensors: Tensors) -> None:
    """One sequence at a time, since a matmul's order of summation can depend on the size of its batch."""
    names = ("q", "out", "lse", "lengths", "starts", *(("k", "v") if tensors.page_table is None else ("page_table",)))
    batched = {name: x for name in names if (x := getattr(tensors, name)) is not None}
    for row in range(tensors.q.shape[0]):
        _attend(settings, tensors._replace(**{name: x[row : row + 1] for name, x in batched.items()}))


def _rows(tensors: Tensors, places: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Each sequence's keys and values at these places, and which of them lie in a page that does not exist."""
    k, v, table = tensors.k, tensors.v, tensors.page_table
    pages, page_size = k.shape[:2]
    ids = torch.arange(pages, device=k.device)[:, None] if table is None else table[:, places // page_size].long()
    if pages == 0:
        k, v = k.new_empty(1, *k.shape[1:]), v.new_empty(1, *v.shape[1:])
    where = ids.clamp(0, len(k) - 1), places % page_size
    # torch 2.8 cannot index fp8 on a CPU, but can index its bytes.
    k, v = (x.view(torch.uint8)[where].view(x.dtype) if x.itemsize == 1 else x[where] for x in (k, v))
    return k.to(dtype), v.to(dtype), (ids < 0) | (ids >= pages)


def _finite(row_max: Tensor) -> Tensor:
    """A maximum that can be subtracted, even where nothing is visible."""
    return row_max.masked_fill(row_max.isneginf(), 0)


def _normalized(acc: Tensor, row_sum: Tensor, row_max: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """`out` and `lse` from the sums of values and of weights, both relative to `exp(row_max)`."""
    denominator = row_sum if sinks is None else row_sum + (sinks.to(row_sum.dtype) - row_max).exp()
    return (acc / denominator[..., None]).masked_fill((row_sum == 0)[..., None], 0), row_max + row_sum.log()
