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
    """The first key that each query sees and the one after its last, both `[batch, T]`.

    The last key that a token sees is its own. A token beyond `q_lengths` has an end of 0.
    """
    (batch, tokens, _, _), device = tensors.q.shape, tensors.q.device
    lengths = torch.full((batch,), capacity(tensors), device=device) if tensors.lengths is None else tensors.lengths
    token, count = (
        torch.arange(tokens, device=device),
        tokens if tensors.q_lengths is None else tensors.q_lengths[:, None],
    )
    end = (lengths[:, None].long() - count + token + 1) * (token < count)
    first = torch.zeros_like(end) if window is None else (end - window).clamp(min=0)
    return first if tensors.starts is None else first.maximum(tensors.starts[:, None]), end


def prepare(tensors: Tensors, settings: Settings) -> Run:
    is_apart = settings.is_deterministic and tensors.q.shape[0] > 1
    attend = partial(_attend_apart if is_apart else _attend, settings)

    def run(each: Tensors) -> None:
        _append(settings, each)
        attend(each)

    return run


def merge(tensors: Parts) -> tuple[Tensor, Tensor]:
    outs, lses, sinks = tensors
    lses = lses.to(wide(outs.dtype))
    row_max = _finite(lses.amax(0)) if len(lses) else lses.new_zeros(lses.shape[1:])
    weights = (lses - row_max).exp()
    acc = (weights[..., None] * outs.masked_fill(lses.isneginf()[..., None], 0)).sum(0)
    out, lse = _normalized(acc, weights.sum(0), row_max, sinks)
    return out.to(outs.dtype).contiguous(), lse.float().contiguous()


prepare_merge = as_is(merge)


@torch.inference_mode()  # Like a kernel, it can then write a cache that was made in that mode.
def _append(settings: Settings, tensors: Tensors) -> None:
    """Writes each new key and value to its token's position, unless that is no place in the cache."""
    if tensors.k_new is None or tensors.v_new is None or not (tensors.k_new.numel() and tensors.k.numel()):
        return
    if not capacity(tensors):
        return
    (pages, page_size), table = tensors.k.shape[:2], tensors.page_table
    positions = ranges(tensors, None)[1] - 1
    places = positions.clamp(0, capacity(tensors) - 1)
    page = torch.arange(pages, device=places.device)[:, None] if table is None else table.gather(1, places // page_size)
    is_written = ((positions >= 0) & (page >= 0) & (page < pages) & ~_is_wrong(tensors)[:, None]).flatten()

    # Picking out the tokens would sync. So the others repeat one that is written, or else store what was there.
    token = torch.arange(len(is_written), device=places.device).where(is_written, is_written.int().argmax())
    where = page.long().clamp(0, pages - 1).expand_as(places).flatten()[token], places.flatten()[token] % page_size
    k_scale, v_scale = _scales(settings, tensors)
    for cache, new, scale in ((tensors.v, tensors.v_new, v_scale), (tensors.k, tensors.k_new, k_scale)):
        rows, stored = new.flatten(0, 1)[token], _indexable(cache)
        if cache.dtype != new.dtype:
            largest = torch.finfo(cache.dtype).max
            rows = (rows.to(scale.dtype) / scale.masked_fill(scale == 0, 1)[:, None]).clamp(-largest, largest)
            rows = rows.masked_fill(rows.isnan(), math.nan).to(cache.dtype)  # A CPU would keep a NaN's sign.
        stored[where] = _indexable(rows).where(is_written[token, None, None], stored[where])


@without_autocast
def _attend(settings: Settings, tensors: Tensors) -> None:
    exact = wide(tensors.q.dtype)
    q = torch.unflatten(tensors.q.to(exact), 2, (tensors.k.shape[2], tensors.q.shape[2] // tensors.k.shape[2]))
    k_scale, v_scale = (x[:, None, None] for x in _scales(settings, tensors))
    first, end = ranges(tensors, settings.window)
    is_wrong = _is_wrong(tensors)[:, None]

    row_max, row_sum = q.new_full(q.shape[:4], -math.inf), q.new_zeros(q.shape[:4])
    acc = q.new_zeros(*q.shape[:4], tensors.v.shape[3])
    for start in range(0, capacity(tensors), CHUNK):
        places = torch.arange(start, min(start + CHUNK, capacity(tensors)), device=q.device)
        sees = (first[..., None] <= places) & (places < end[..., None])
        k, v, is_missing = _rows(tensors, places, exact)
        is_wrong = is_wrong | (sees & is_missing[:, None]).any(2)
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
    cache = ("k", "v") if tensors.page_table is None else ("page_table",)
    names = ("q", "out", "lse", "lengths", "starts", "q_lengths", *cache)
    batched = {name: x for name in names if (x := getattr(tensors, name)) is not None}
    for row in range(tensors.q.shape[0]):
        _attend(settings, tensors._replace(**{name: x[row : row + 1] for name, x in batched.items()}))


def _is_wrong(tensors: Tensors) -> Tensor:
    """Which sequences have a length, a start or a number of tokens out of range."""
    is_wrong = tensors.q.new_zeros(tensors.q.shape[0], dtype=torch.bool)
    keys, tokens = capacity(tensors), tensors.q.shape[1]
    for x, most in ((tensors.lengths, keys), (tensors.starts, keys), (tensors.q_lengths, tokens)):
        if x is not None:
            is_wrong |= (x < 0) | (x.long() > most)
    return is_wrong


def _scales(settings: Settings, tensors: Tensors) -> list[Tensor]:
    """Those of k and of v, each `[1]` or `[KV heads]`."""
    exact, pairs = wide(tensors.q.dtype), ((tensors.k_scale, settings.k_scale), (tensors.v_scale, settings.v_scale))
    ones = tensors.q.new_ones(1, dtype=exact)
    return [ones * number if x is None else x.to(exact).flatten() for x, number in pairs]


def _indexable(x: Tensor) -> Tensor:
    """Torch 2.8 cannot index fp8 on a CPU, but can index its bytes."""
    return x.view(torch.uint8) if x.itemsize == 1 else x


def _rows(tensors: Tensors, places: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """Each sequence's keys and values at these places, and which of them lie in a page that does not exist."""
    k, v, table = tensors.k, tensors.v, tensors.page_table
    pages, page_size = k.shape[:2]
    ids = torch.arange(pages, device=k.device)[:, None] if table is None else table[:, places // page_size].long()
    if pages == 0:
        k, v = k.new_empty(1, *k.shape[1:]), v.new_empty(1, *v.shape[1:])
    where = ids.clamp(0, len(k) - 1), places % page_size
    k, v = (_indexable(x)[where].view(x.dtype) for x in (k, v))
    return k.to(dtype), v.to(dtype), (ids < 0) | (ids >= pages)


def _finite(row_max: Tensor) -> Tensor:
    """A maximum that can be subtracted, even where nothing is visible."""
    return row_max.masked_fill(row_max.isneginf(), 0)


def _normalized(acc: Tensor, row_sum: Tensor, row_max: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """`out` and `lse` from the sums of values and of weights, both relative to `exp(row_max)`."""
    denominator = row_sum if sinks is None else row_sum + (sinks.to(row_sum.dtype) - row_max).exp()
    return (acc / denominator[..., None]).masked_fill((row_sum == 0)[..., None], 0), row_max + row_sum.log()
