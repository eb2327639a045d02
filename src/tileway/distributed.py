"""Ulysses sequence parallelism: ranks trade their run of the tokens for a share of the heads, and back."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from tileway.ops import checks

__all__ = ["head_range", "ulysses"]

SEQ, HEADS = 1, 2


class _Split(NamedTuple):
    """How one tensor travels: each rank's part of the axis that it is cut along, and of the one it is joined along."""

    cut: int
    sent: Sequence[int]
    joined: int
    received: Sequence[int]

    def reversed(self) -> _Split:
        return _Split(self.joined, self.received, self.cut, self.sent)


def head_range(heads: int, group: dist.ProcessGroup | None = None) -> range:
    """This rank's heads inside `ulysses`. The first ranks take the spare ones, and a rank may have none."""
    rank, ranks = _place(group)
    shares = _shares(checks.integer("heads", heads, least=0), ranks)
    return range(sum(shares[:rank]), sum(shares[: rank + 1]))


def ulysses(
    fn: Callable[..., Any],
    *tensors: Tensor,
    group: dist.ProcessGroup | None = None,
    seq_lens: Sequence[int] | None = None,
) -> Any:
    """Runs `fn` on the whole sequence for this rank's heads, and returns this rank's tokens for all heads.

    Every rank of the group must call it, and later run its backward pass.

    Args:
        fn: Takes the tensors as `[batch, seq, this rank's heads, ...]`. It returns one such tensor, or a tuple of them.
        tensors: This rank's run of the sequence, `[batch, tokens, heads, ...]`, of any dtypes and strides.
        group: The ranks that share the sequence, in its order; all by default.
        seq_lens: Every rank's number of tokens. Without it they are exchanged, and the host waits for that.
    """
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}")
    rank, ranks = _place(group)
    heads = _heads(tensors, ranks)
    lengths = _lengths(tensors, seq_lens, group)
    shares = {count: _shares(count, ranks) for count in heads}
    tie = None
    if ranks > 1:
        splits = [_Split(HEADS, shares[count], SEQ, lengths) for count in heads]
        tie, *gathered = _exchange(group, splits, [x.requires_grad for x in tensors], None, *tensors)
        tensors = tuple(gathered)

    returned = fn(*tensors)
    results = returned if isinstance(returned, tuple) else (returned,)
    by_share = {each[rank]: each for each in shares.values()}
    for x in results:
        _check_result(x, sum(lengths), list(by_share), tensors[0].device)
    if ranks == 1 or not results:
        return returned
    splits = [_Split(SEQ, lengths, HEADS, by_share[x.shape[HEADS]]) for x in results]
    # Where a rank has no heads, fn may ignore its inputs. The tie takes its backward pass through them all the same,
    # and dtypes alone decide which gradients travel, so that no rank waits for another in vain.
    has_gradients = [x.is_floating_point() or x.is_complex() for x in results]
    _, *scattered = _exchange(group, splits, has_gradients, tie, *results)
    return scattered[0] if isinstance(returned, Tensor) else tuple(scattered)


class _Exchange(torch.autograd.Function):
    """An all-to-all whose gradient is the opposite one. An empty tensor, the tie, passes through beside the others."""

    @staticmethod
    def forward(
        ctx: Any, group: Any, splits: list[_Split], has_gradients: list[bool], tie: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        results = _all_to_all(tensors, splits, group)
        ctx.group, ctx.splits, ctx.has_gradients = group, splits, has_gradients
        constants = [
            result
            for x, result, has_gradient in zip(tensors, results, has_gradients, strict=True)
            if not has_gradient or (x.numel() and not x.requires_grad)
        ]
        ctx.mark_non_differentiable(*constants)
        return torch.empty(0, device=tensors[0].device), *results

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, tie: Tensor, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        wanted = [index for index, has_gradient in enumerate(ctx.has_gradients) if has_gradient]
        arrived = _all_to_all([gradients[i] for i in wanted], [ctx.splits[i].reversed() for i in wanted], ctx.group)
        found = dict(zip(wanted, arrived, strict=True))
        return None, None, None, tie if ctx.needs_input_grad[3] else None, *map(found.get, range(len(gradients)))


_exchange: Callable[..., tuple[Tensor, ...]] = _Exchange.apply


def _all_to_all(tensors: Sequence[Tensor], splits: Sequence[_Split], group: Any) -> list[Tensor]:
    """One collective for all the tensors, as bytes. The results are contiguous."""
    rank, ranks = _place(group)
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
    with torch.autocast(receive.device.type, enabled=False):  # whose `cat` refuses some dtypes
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


def _shares(heads: int, ranks: int) -> list[int]:
    return [heads // ranks + (rank < heads % ranks) for rank in range(ranks)]


def _place(group: Any) -> tuple[int, int]:
    """This process's rank in the group, and the group's size. With no process group it is alone."""
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"group must include this process, which is rank {dist.get_rank()} of the world")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup or None, got {type(group).__name__}")
    return dist.get_rank(group), dist.get_world_size(group)


def _heads(tensors: Sequence[Any], ranks: int) -> list[int]:
    """Checks the tensors, and returns each one's number of heads."""
    if not tensors:
        raise ValueError("tensors must hold at least one tensor, got none")
    for index, x in enumerate(tensors):
        _check_axes(f"tensors[{index}]", x)
        if (x.shape[SEQ], x.device) != (tensors[0].shape[SEQ], tensors[0].device):
            raise ValueError(
                f"tensors[{index}] must have the first's {tensors[0].shape[SEQ]} tokens and be on {tensors[0].device}, "
                f"got shape {tuple(x.shape)} on {x.device}"
            )
    heads = [x.shape[HEADS] for x in tensors]
    if len(set(heads)) > 1 and any(count % ranks for count in heads):  # a query could be parted from its keys
        raise ValueError(f"tensors must have the same number of heads, or multiples of the {ranks} ranks, got {heads}")
    return heads


def _lengths(tensors: Sequence[Tensor], seq_lens: Any, group: Any) -> Sequence[int]:
    (rank, ranks), tokens = _place(group), tensors[0].shape[SEQ]
    if seq_lens is not None:
        lengths = checks.integers("seq_lens", seq_lens, least=0, length=ranks)
        if lengths[rank] != tokens:
            raise ValueError(f"seq_lens[{rank}] must be this rank's {tokens} tokens, got {lengths[rank]}")
        return lengths
    if ranks == 1:
        return [tokens]
    # A checksum of all that the ranks must agree on travels for free, and turns a hang into an error on each of them.
    facts = [(_resized(x.shape, SEQ, -1), x.dtype, x.requires_grad and torch.is_grad_enabled()) for x in tensors]
    mine = torch.tensor([tokens, zlib.crc32(repr(facts).encode())], device=tensors[0].device)
    everyone = [torch.empty_like(mine) for _ in range(ranks)]
    dist.all_gather(everyone, mine, group=group)
    found, checksums = torch.stack(everyone, dim=1).tolist()
    if others := [other for other, checksum in enumerate(checksums) if checksum != checksums[rank]]:
        raise ValueError(
            f"tensors must differ between ranks in their tokens alone, but those of ranks {others} differ from rank "
            f"{rank}'s, whose shapes, dtypes and requires_grad are {facts}"
        )
    return tuple(found)


def _check_axes(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if x.dim() < 3:
        raise ValueError(f"{name} must be [batch, seq, heads, ...], got shape {tuple(x.shape)}")


def _check_result(x: Any, tokens: int, heads: list[int], device: torch.device) -> None:
    _check_axes("each result of fn", x)
    if x.shape[SEQ] != tokens or x.shape[HEADS] not in heads or x.device != device:
        raise ValueError(
            f"each result of fn must be [batch, {tokens}, {' or '.join(map(str, heads))}, ...] on {device} like its "
            f"inputs, got shape {tuple(x.shape)} on {x.device}"
        )
