"""Validates the arguments of `ulysses`, that the ranks agree on them, and the results of its `fn`."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tileway.ops import validate

SEQ, HEADS = 1, 2


def place(group: Any) -> tuple[int, int]:
    """This process's rank in the group, and the group's size. With no process group it is alone."""
    if group is None and not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(f"group must include this process, which is rank {dist.get_rank()} of the world")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"group must be a ProcessGroup or None, got {type(group).__name__}")
    return dist.get_rank(group), dist.get_world_size(group)


def heads(tensors: Sequence[Any], ranks: int) -> list[int]:
    """Validates the tensors, and returns each one's number of heads."""
    if not tensors:
        raise ValueError("tensors must hold at least one tensor, got none")
    for index, x in enumerate(tensors):
        _validate_axes(f"tensors[{index}]", x)
        if (x.shape[SEQ], x.device) != (tensors[0].shape[SEQ], tensors[0].device):
            raise ValueError(
                f"tensors[{index}] must have the first's {tensors[0].shape[SEQ]} tokens and be on {tensors[0].device}, "
                f"got shape {tuple(x.shape)} on {x.device}"
            )
    counts = [x.shape[HEADS] for x in tensors]
    # Uneven shares of different counts could part a query head from its KV head.
    if len(set(counts)) > 1 and any(count % ranks for count in counts):
        raise ValueError(f"tensors must have the same number of heads, or multiples of the {ranks} ranks, got {counts}")
    return counts


def lengths(tensors: Sequence[Tensor], seq_lens: Any, group: Any) -> Sequence[int]:
    """Every rank's number of tokens."""
    (rank, ranks), tokens = place(group), tensors[0].shape[SEQ]
    if seq_lens is not None:
        given = validate.integers("seq_lens", seq_lens, least=0, length=ranks)
        if given[rank] != tokens:
            raise ValueError(f"seq_lens[{rank}] must be this rank's {tokens} tokens, got {given[rank]}")
        return given
    if ranks == 1:
        return [tokens]
    # A checksum of all that the ranks must agree on travels for free, and turns a hang into an error on each of them.
    trains = torch.is_grad_enabled()
    facts = [((x.shape[0], -1, *x.shape[HEADS:]), x.dtype, x.requires_grad and trains) for x in tensors]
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


def result(x: Any, tokens: int, shares: list[int], device: torch.device) -> None:
    """Validates a result of `fn`, whose heads must be this rank's share of some input's."""
    _validate_axes("each result of fn", x)
    if x.shape[SEQ] != tokens or x.shape[HEADS] not in shares or x.device != device:
        raise ValueError(
            f"each result of fn must be [batch, {tokens}, {' or '.join(map(str, shares))}, ...] on {device} like its "
            f"inputs, got shape {tuple(x.shape)} on {x.device}"
        )


def _validate_axes(name: str, x: Any) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, got a sparse or nested one")
    if x.dim() < 3:
        raise ValueError(f"{name} must be [batch, seq, heads, ...], got shape {tuple(x.shape)}")
