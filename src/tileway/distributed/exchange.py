"""The all-to-all that moves tensors between ranks, and its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable


class Split(NamedTuple):
    """How one tensor travels: each rank's part of the axis that it is cut along, and of the one it is joined along."""

    cut: int
    sent: Sequence[int]
    joined: int
    received: Sequence[int]

    def reversed(self) -> Split:
        return Split(self.joined, self.received, self.cut, self.sent)


class _Exchange(torch.autograd.Function):
    """An all-to-all whose gradient is the opposite one. An empty tensor, the tie, passes through beside the others.

    `has_gradients` says whose gradients travel, and must be the same on all ranks. `tracked` says which of this rank's
    results require grad.
    """

    @staticmethod
    def forward(
        ctx: Any,
        group: Any,
        splits: list[Split],
        has_gradients: list[bool],
        tracked: list[bool],
        tie: Tensor | None,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        results = _all_to_all(tensors, splits, group)
        ctx.group, ctx.splits, ctx.has_gradients = group, splits, has_gradients
        ctx.mark_non_differentiable(*(x for x, is_tracked in zip(results, tracked, strict=True) if not is_tracked))
        return torch.empty(0, device=tensors[0].device), *results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, tie: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [index for index, has_gradient in enumerate(ctx.has_gradients) if has_gradient]
        arrived = _all_to_all([gradients[i] for i in wanted], [ctx.splits[i].reversed() for i in wanted], ctx.group)
        found = dict(zip(wanted, arrived, strict=True))
        d_tie = tie if ctx.needs_input_grad[4] else None
        return None, None, None, None, d_tie, *map(found.get, range(len(gradients)))


exchange: Callable[..., tuple[Tensor, ...]] = _Exchange.apply


def _all_to_all(tensors: Sequence[Tensor], splits: Sequence[Split], group: Any) -> list[Tensor]:
    """One collective for all the tensors, as bytes. The results are contiguous."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    pairs = list(zip(tensors, splits, strict=True))
    outgoing = [x.split_with_sizes(split.sent, split.cut) for x, split in pairs]
    incoming = [
        [_resized(parts[rank].shape, split.joined, size) for size in split.received]
        for parts, split in zip(outgoing, splits, strict=True)
    ]
    send, send_sizes, slots = _buffer(tensors, [[part.shape for part in parts] for parts in outgoing], ranks)
    receive, receive_sizes, arrivals = _buffer(tensors, incoming, ranks)
    for places, parts in zip(slots, outgoing, strict=True):
        for place, part in zip(places, parts, strict=True):
            place.copy_(part)
    dist.all_to_all_single(receive, send, receive_sizes, send_sizes, group=group)
    del send, slots
    with torch.autocast(receive.device.type, enabled=False):  # Under autocast, `cat` refuses some dtypes.
        return [torch.cat(parts, split.joined).contiguous() for parts, split in zip(arrivals, splits, strict=True)]


def _buffer(
    tensors: Sequence[Tensor], shapes: Sequence[Sequence[Sequence[int]]], ranks: int
) -> tuple[Tensor, list[int], list[list[Tensor]]]:
    """Bytes for parts of `shapes[tensor][rank]`, rank by rank; how many are each rank's; and the parts, as views."""
    alignment = max(x.element_size() for x in tensors)
    counts = [[math.prod(each[rank]) for each in shapes] for rank in range(ranks)]
    sizes = [
        [-(-count * x.element_size() // alignment) * alignment for count, x in zip(row, tensors, strict=True)]
        for row in counts
    ]
    buffer = torch.empty(sum(map(sum, sizes)), dtype=torch.uint8, device=tensors[0].device)
    views: list[list[Tensor]] = [[] for _ in tensors]
    for position, piece in enumerate(buffer.split_with_sizes([size for row in sizes for size in row])):
        rank, index = divmod(position, len(tensors))
        views[index].append(piece.view(tensors[index].dtype)[: counts[rank][index]].view(shapes[index][rank]))
    return buffer, [sum(row) for row in sizes], views


def _resized(shape: Sequence[int], axis: int, size: int) -> tuple[int, ...]:
    return *shape[:axis], size, *shape[axis + 1 :]
