"""The oracle, which shares no code with the routes. In float64 it is the truth, and in 16 bits the yardstick."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def decode_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    lengths: Tensor | None = None,
    q_lengths: Tensor | None = None,
    starts: Tensor | None = None,
    page_table: Tensor | None = None,
    window: int | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """One query token at a time, on just the keys that it sees. Every index must be in range.

    It writes nothing. A call with `k_new` and `v_new` is `append` and then this.
    """
    (batch, tokens, heads, dim), (_, page_size, kv_heads, width) = q.shape, v.shape
    out = q.new_zeros(batch, tokens, heads, width)
    lse = q.new_full((batch, tokens, heads), -math.inf)
    whole = page_size if page_table is None else page_size * page_table.shape[1]
    for row in range(batch):
        length, start = whole if lengths is None else int(lengths[row]), 0 if starts is None else int(starts[row])
        count = tokens if q_lengths is None else int(q_lengths[row])
        for token, position in enumerate(range(length - count, length)):
            first = start if window is None else max(start, position - window + 1)
            if first > position:
                continue
            seen = torch.arange(first, position + 1, device=q.device)
            where = (row, seen) if page_table is None else (page_table[row, seen // page_size], seen % page_size)
            keys, values = _scaled(_at(k, where).to(q.dtype), k_scale), _scaled(_at(v, where).to(q.dtype), v_scale)
            scores = q[row, token].reshape(kv_heads, -1, dim) @ keys.permute(1, 2, 0)
            scores = scores.flatten(0, 1) * (dim**-0.5 if scale is None else scale)
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            logits = scores if sinks is None else torch.cat([scores, sinks[:, None].to(q.dtype)], 1)
            weights = logits.softmax(1)[:, : len(seen)].reshape(kv_heads, -1, len(seen))
            out[row, token], lse[row, token] = (weights @ values.transpose(0, 1)).flatten(0, 1), scores.logsumexp(1)
    return (out, lse.to(torch.promote_types(q.dtype, torch.float32))) if return_lse else out


def append(
    k: Tensor,
    v: Tensor,
    k_new: Tensor,
    v_new: Tensor,
    *,
    lengths: Tensor | None = None,
    q_lengths: Tensor | None = None,
    starts: Tensor | None = None,
    page_table: Tensor | None = None,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
) -> None:
    """Writes the new tokens into k and v, one at a time. An index may be out of range."""
    (batch, tokens, _, _), (pages, page_size, _, _) = k_new.shape, k.shape
    whole = page_size if page_table is None else page_size * page_table.shape[1]
    if k.dtype != k_new.dtype:
        k, v, k_new, v_new = k.view(torch.uint8), v.view(torch.uint8), _e4m3(k_new, k_scale), _e4m3(v_new, v_scale)
    for row in range(batch):
        length, start = whole if lengths is None else int(lengths[row]), 0 if starts is None else int(starts[row])
        count = tokens if q_lengths is None else int(q_lengths[row])
        if not (0 <= length <= whole and 0 <= start <= whole and 0 <= count <= tokens):
            continue
        for position in range(max(length - count, 0), length):
            page = row if page_table is None else int(page_table[row, position // page_size])
            if 0 <= page < pages:
                v[page, position % page_size] = v_new[row, position - length + count]
                k[page, position % page_size] = k_new[row, position - length + count]  # last, since v may view k


def merge_attention(outs: Tensor, lses: Tensor, *, sinks: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A softmax over the parts, with the sink as one more."""
    logits = lses if sinks is None else torch.cat([lses, sinks.to(lses.dtype).expand(1, *lses.shape[1:])])
    shares = logits.softmax(0)[: len(lses), ..., None].to(outs.dtype)
    return torch.where(lses[..., None] == -math.inf, 0, shares * outs).sum(0), lses.logsumexp(0)


def _scaled(x: Tensor, scale: float | Tensor) -> Tensor:
    """`x` is `[keys, KV heads, dim]`."""
    return (x * scale.reshape(-1, 1)).to(x.dtype) if isinstance(scale, Tensor) else x * scale


def _e4m3(x: Tensor, scale: float | Tensor) -> Tensor:
    """The byte of the fp8 number nearest to `x / scale` in fp32, or the even one of two. NaN is 0x7F."""
    divisor = torch.as_tensor(scale, dtype=torch.float32).cpu().reshape(-1, 1)
    divisor = divisor.where(divisor != 0, 1)
    quotient = (x.cpu().double() / divisor.double()).float().contiguous()
    numbers = torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    midpoints = (numbers[:-1] + numbers[1:]) / 2
    down, up = (torch.bucketize(quotient.abs(), midpoints, right=right) for right in (False, True))
    bits = down.where(down % 2 == 0, up) + 0x80 * quotient.signbit()
    return bits.masked_fill(quotient.isnan(), 0x7F).to(x.device, torch.uint8)


def _at(x: Tensor, where: tuple[int | Tensor, Tensor]) -> Tensor:
    """torch 2.8 cannot index fp8 on a CPU, but can index its bytes."""
    return x.view(torch.uint8)[where].view(x.dtype) if x.itemsize == 1 else x[where]
