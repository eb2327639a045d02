"""The public functions: which heads are whose, and what travels when."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tileway.distributed import arguments
from tileway.distributed.arguments import HEADS, SEQ
from tileway.distributed.exchange import Split, exchange
from tileway.ops import validate


def head_range(heads: int, group: dist.ProcessGroup | None = None) -> range:
    """This rank's heads inside `ulysses`. The first ranks take the spare ones, and a rank may have none."""
    rank, ranks = arguments.place(group)
    shares = _shares(validate.integer("heads", heads, least=0), ranks)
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
    rank, ranks = arguments.place(group)
    heads = arguments.heads(tensors, ranks)
    lengths = arguments.lengths(tensors, seq_lens, group)
    shares = {count: _shares(count, ranks) for count in heads}
    if ranks > 1:
        splits, tracked = [Split(HEADS, shares[n], SEQ, lengths) for n in heads], [x.requires_grad for x in tensors]
        tie, *gathered = exchange(group, splits, tracked, tracked, None, *tensors)
        tensors = tuple(gathered)

    returned = fn(*tensors)
    results = returned if isinstance(returned, tuple) else (returned,)
    by_share = {each[rank]: each for each in shares.values()}
    for x in results:
        arguments.result(x, sum(lengths), list(by_share), tensors[0].device)
    if ranks == 1 or not results:
        return returned
    splits = [Split(SEQ, lengths, HEADS, by_share[x.shape[HEADS]]) for x in results]
    # Where a rank has no heads, fn may ignore its inputs. The tie takes its backward pass through them all the same,
    # and dtypes alone decide which gradients travel, so that no rank waits for another in vain.
    has_gradients = [x.is_floating_point() or x.is_complex() for x in results]
    tracked = [
        x.requires_grad or (has_gradient and tie.requires_grad and not x.numel())
        for x, has_gradient in zip(results, has_gradients, strict=True)
    ]
    if min(heads) < ranks:
        tracked = _tracked_on_the_first_rank(tracked, rank >= min(heads), tie.device, group)
        tie = tie if tie.requires_grad else tie.new_empty(0, requires_grad=any(tracked))
    _, *scattered = exchange(group, splits, has_gradients, tracked, tie, *results)
    return scattered[0] if isinstance(returned, Tensor) else tuple(scattered)


def _tracked_on_the_first_rank(tracked: list[bool], is_idle: bool, device: torch.device, group: Any) -> list[bool]:
    """A rank with no heads cannot tell which results require grad, yet must join the others' backward pass.

    Only such a rank reads the answer, so only its host waits. In a graph's capture it cannot, and keeps its own guess.
    """
    flags = torch.stack([torch.full((), each, dtype=torch.uint8, device=device) for each in tracked])
    dist.broadcast(flags, group=group, group_src=0)
    is_capturing = device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    return flags.bool().tolist() if is_idle and torch.is_grad_enabled() and not is_capturing else tracked


def _shares(heads: int, ranks: int) -> list[int]:
    return [heads // ranks + (rank < heads % ranks) for rank in range(ranks)]
