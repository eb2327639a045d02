"""What window attention is timed against."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from tileway.measure.cases import Peer
from tileway.measure.families.vdn_window import oracle

FLEX_BLOCK = 128

Grid = tuple[int, int, int]


def flex(grid: Grid) -> Peer:
    """Compiled, with the default window and anchors."""
    return Peer("FlexAttention", partial(_flex, grid))


def _flex(grid: Grid, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _compiled_flex(grid, q.device)(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)


@cache
def _compiled_flex(grid: Grid, device: torch.device) -> Callable[..., Tensor]:
    """Its block mask is built once, and not timed."""
    from torch.nn.attention.flex_attention import BlockMask, flex_attention

    tokens = math.prod(grid)
    # A frame is longer than a block, so a block's corners tell all. `create_block_mask` would look at every pair.
    starts = torch.arange(0, tokens, FLEX_BLOCK, device=device)
    ends = torch.stack([starts, (starts + FLEX_BLOCK).clamp(max=tokens) - 1])
    corners = oracle.sees(ends[:, None, :, None], ends[None, :, None, :], grid=grid).flatten(0, 1)
    is_whole = starts + FLEX_BLOCK <= tokens
    full = corners.all(0) & is_whole & is_whole[:, None]
    mask = BlockMask.from_kv_blocks(
        *_listed(corners.any(0) & ~full), *_listed(full), BLOCK_SIZE=FLEX_BLOCK, seq_lengths=(tokens, tokens),
        mask_mod=lambda _batch, _head, query, key: oracle.sees(query, key, grid=grid),
    )  # fmt: skip
    return partial(torch.compile(flex_attention, dynamic=False), block_mask=mask)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    chosen = blocks[None, None].int()
    return chosen.sum(3, dtype=torch.int32), chosen.argsort(stable=True, descending=True).int()
